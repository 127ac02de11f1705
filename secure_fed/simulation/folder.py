"""A simulated run's folder: its identity, and the throwaway keys that let it resume."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from protocols.messages import COORDINATOR
from protocols.wire import RunContext
from secure_fed.errors import InputError
from secure_fed.storage import read_json, write_json
from secure_fed.study.checks import validate
from secure_fed.study.settings import Settings

FORMAT = 1
_RUN_FILE = "run.json"
_KEYS_FILE = "simulation-keys.json"


class RunFolder:
    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self._settings = path, settings
        self._run, self._keys = path / COORDINATOR / _RUN_FILE, path / _KEYS_FILE

    def site(self, name: str) -> Path:
        return self.path / "sites" / name

    def check(self, *, resume: bool) -> None:
        """Refuse a folder that this run would damage. An empty or absent one is always fine."""
        path = self.path
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return
        if not self._run.is_file():
            raise InputError(f"{path} already exists, and is not a run; choose another --out")
        if not resume:
            mend = "choose another --out" if self.finished else "add --resume, or another --out"
            raise InputError(f"{path} already exists and holds a run; {mend}")
        before, now = (
            validate(read_json(self._run, FORMAT)["study"]).agreed(),
            self._settings.agreed(),
        )
        if changed := sorted(k for k in before.keys() | now.keys() if before.get(k) != now.get(k)):
            raise InputError(
                f"{path} was started with other settings for {', '.join(changed)}; repeat the "
                "same study and --set, or choose another --out"
            )

    @property
    def finished(self) -> bool:
        return self._run.exists() and not self._keys.exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{self.path} is in use by another run; let it end") from None
            yield
        finally:
            os.close(descriptor)

    def open(self) -> tuple[RunContext, dict[str, Ed25519PrivateKey]]:
        if not self._run.exists():
            self._create()
        run, stored = read_json(self._run, FORMAT), read_json(self._keys, FORMAT)["keys"]
        keys = {
            n: Ed25519PrivateKey.from_private_bytes(bytes.fromhex(k)) for n, k in stored.items()
        }
        public = {name: key.public_key() for name, key in keys.items()}
        return RunContext(bytes.fromhex(run["study_digest"]), run["run"], public), keys

    def _create(self) -> None:
        settings = self._settings
        keys = {
            name: Ed25519PrivateKey.generate().private_bytes_raw().hex()
            for name in (COORDINATOR, *settings.sites)
        }
        write_json(self._keys, {"format": FORMAT, "keys": keys}, mode=0o600)
        for name in settings.sites:
            self.site(name).mkdir(parents=True, exist_ok=True)
        run = {"run": secrets.token_hex(16), "study_digest": settings.digest().hex()}
        write_json(self._run, {"format": FORMAT, **run, "study": settings.agreed()})

    def finish(self) -> None:
        """Without the keys, nobody can sign a rewritten ledger."""
        self._keys.unlink()
