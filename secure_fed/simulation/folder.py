"""A simulated run's folder, and the throwaway keys that let it resume."""

import secrets
from dataclasses import replace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.coordinator.transcript import TRANSCRIPT_FILE
from secure_fed.errors import InputError
from secure_fed.plan.plan import Plan
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.protocols.wire import RunContext
from secure_fed.storage import CHECKPOINT_FILE, is_unused, read_json, write_json
from secure_fed.study.binding import RUN_FILE, SIMULATION, Binding

FORMAT = 1


class RunFolder:
    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self._plan = path, plan
        self._run, self._keys = path / COORDINATOR / RUN_FILE, path / "simulation-keys.json"

    def site(self, name: str) -> Path:
        return self.path / "sites" / name

    def check(self, *, resume: bool) -> None:
        """Refuse a folder that this run would damage. An empty or absent one is always fine."""
        path = self.path
        if is_unused(path):
            return
        if not self._run.is_file() or (binding := Binding.read(self._run)).party != SIMULATION:
            raise InputError(f"{path} already exists, and is no simulation; choose another --out")
        if not resume:
            fix = "choose another --out" if self.finished else "add --resume, or another --out"
            raise InputError(f"{path} already exists and holds a run; {fix}")
        if changed := binding.changes(self._plan, path):
            raise InputError(
                f"{path} was started with other settings for {', '.join(changed)}; repeat the "
                "same study and --set, or choose another --out"
            )

    @property
    def finished(self) -> bool:
        return (self.path / "metrics.json").exists() and not self._keys.exists()

    @property
    def has_begun(self) -> bool:
        return any(self._run.with_name(n).exists() for n in (CHECKPOINT_FILE, TRANSCRIPT_FILE))

    def open(self) -> tuple[RunContext, dict[str, Ed25519PrivateKey]]:
        """Make or reopen the folder, and return the run's context and every party's key."""
        plan = self._plan
        if not self._run.exists():
            Binding.new(SIMULATION, f"simulated-{secrets.token_hex(16)}", plan).write(self._run)
        if not self._keys.exists():
            if self.has_begun:
                raise InputError(
                    f"{self._keys} is missing, and the run's logs cannot go on without it; "
                    "restore it, or start a new run with another --out"
                )
            made = {name: secrets.token_hex(32) for name in (COORDINATOR, *plan.sites)}
            write_json(self._keys, {"format": FORMAT, "keys": made}, mode=0o600)
        binding = Binding.read(self._run)
        for name in plan.sites:
            if not (self.site(name) / RUN_FILE).exists():
                replace(binding, party=name).write(self.site(name) / RUN_FILE)
        keys = {
            name: Ed25519PrivateKey.from_private_bytes(bytes.fromhex(key))
            for name, key in read_json(self._keys, FORMAT)["keys"].items()
        }
        public = {n: k.public_key() for n, k in keys.items()}
        return RunContext(bytes.fromhex(binding.study_digest), binding.run or "", public), keys

    def finish(self) -> None:
        """Delete the keys, so that nobody can sign a rewritten ledger."""
        self._keys.unlink()
