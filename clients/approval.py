"""An operator's approval: of one study, for one run, from one folder.

A second run needs the operator again, since repeating a run with one site absent exposes it, and
spends ε again. The approval lies in the run's folder, which can be copied. So the identity's store
records which run it was spent on, and how far the ledger had gone before each answer left. Only a
folder whose ledger holds every such answer can go on, and of two equal copies only the first that
answers.
"""

from dataclasses import replace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.clients.identity_store import BUDGET_FILE, IdentityRecords, IdentityStore, JoinedRun
from secure_fed.clients.run_store import LEDGER_FILE, check_store
from secure_fed.errors import InputError
from secure_fed.plan.plan import Plan
from secure_fed.protocols.messages import ChainHead
from secure_fed.storage import is_unused
from secure_fed.study.binding import RUN_FILE, Binding

_OR_ANEW = "or approve a new run with another --out"


def find_approval(folder: Path, name: str, plan: Plan) -> Binding | None:
    """Return the approval that `folder` already holds for this study, or None if it is new."""
    if is_unused(folder):
        return None
    path = folder / RUN_FILE
    if not path.is_file() and (folder / LEDGER_FILE).exists():
        raise InputError(f"{path} is missing; restore it from a backup, {_OR_ANEW}")
    if not path.is_file() or (binding := Binding.read(path)).party != name:
        raise InputError(f"{folder} already exists, and is not {name}'s run; choose another --out")
    if changed := binding.changes(plan, folder):
        raise InputError(
            f"the study has changed in {', '.join(changed)} since it was approved for {folder}; "
            "restore it, or approve the new one with another --out"
        )
    return binding


class Approval:
    """A folder's right to answer in its run. `home` is the folder of the site's identity.

    Making one verifies the folder's store, and writes nothing. Every method raises `InputError` if
    the folder is damaged, or lacks an answer that was sent on this approval.
    """

    def __init__(self, folder: Path, home: Path, key: Ed25519PrivateKey) -> None:
        self._folder, self._store = folder, IdentityStore(home / BUDGET_FILE)
        self.binding = Binding.read(folder / RUN_FILE)
        records = self._store.read()  # before the ledger, which a running site extends first
        hashes = check_store(folder, key, joined=False)
        run = self._run_in(records)
        self._seen = self._record(records, run) if run else None
        if run and self._seen and self._seen.head not in ("", *(each.hex() for each in hashes)):
            raise self._behind(run, self._seen)

    def spend_on(self, run: str) -> None:
        """Tie the approval to `run`, unless it was spent on another."""
        with self._store.transaction() as records:
            if (spent_on := self._run_in(records)) not in (None, run):
                raise InputError(
                    f"the approval in {self._folder} was spent on run {spent_on}, and the "
                    f"coordinator offers a second run, {run}; if you agree to it, approve again "
                    "with another --out"
                )
            joined = JoinedRun(self.binding.nonce, str(self._folder.resolve()))
            if spent_on is None:
                records.runs.setdefault(run, joined)
            self._seen = self._seen or joined
            self._require_latest(records, run)
        if self.binding.run is None:
            self.binding = replace(self.binding, run=run)
            self.binding.write(self._folder / RUN_FILE)

    def note_answer(self, head: ChainHead) -> None:
        """Call with the ledger's head after an answer is in the ledger, and before it leaves."""
        run, folder = self.binding.run or "", str(self._folder.resolve())
        joined = JoinedRun(self.binding.nonce, folder, head.entries, head.digest.hex())
        with self._store.transaction() as records:
            self._require_latest(records, run)
            records.runs[run] = joined
        self._seen = joined

    def _run_in(self, records: IdentityRecords) -> str | None:
        runs = (run for run, each in records.runs.items() if each.approval == self.binding.nonce)
        return self.binding.run or next(runs, None)

    def _record(self, records: IdentityRecords, run: str) -> JoinedRun:
        if (joined := records.runs.get(run)) is None:
            raise InputError(
                f"{self._store.path} has no record of run {run}, so nothing shows that "
                f"{self._folder} holds all that this site has sent in it; restore the identity "
                f"from its latest backup, {_OR_ANEW}"
            )
        # From a second folder, or an emptied one, the site would not know what it had answered.
        if joined.approval != self.binding.nonce:
            raise InputError(
                f"this identity has already joined run {run} from {joined.folder}, under another "
                f"approval than {self._folder / RUN_FILE}; stop any other process, and give that "
                "folder, as it was, as --out"
            )
        return joined

    def _require_latest(self, records: IdentityRecords, run: str) -> None:
        joined = self._record(records, run)
        if self._seen is None or joined.head != self._seen.head:
            raise self._behind(run, joined)

    def _behind(self, run: str, joined: JoinedRun) -> InputError:
        return InputError(
            f"{self._folder / LEDGER_FILE} is missing answers that this approval has sent in run "
            f"{run}, from {joined.folder}, and a copy or an older backup would spend them again; "
            f"restore or give the folder's latest state, {_OR_ANEW}"
        )
