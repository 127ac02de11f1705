"""An operator's approval: of one study, for one run, from one folder.

A second run needs the operator again, since repeating a run with one site absent exposes it,
and spends ε again. The approval lies in the run's folder, which can be copied; what it was
spent on is kept with the identity.
"""

from dataclasses import replace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from secure_fed.clients import joined
from secure_fed.clients.budget import BUDGET_FILE, Budget
from secure_fed.clients.gate import LEDGER_FILE
from secure_fed.clients.joined import Joined, exclusive, record_of, records_in
from secure_fed.errors import InputError
from secure_fed.ledger.chain import BrokenChainError, links_of, read_chain
from secure_fed.plan.plan import Plan
from secure_fed.storage import is_unused
from secure_fed.study.binding import RUN_FILE, Binding

_OR_ANEW = "or approve a new run with another --out"


def find_approval(folder: Path, name: str, plan: Plan) -> Binding | None:
    """The approval that `folder` already holds for this study; None if the folder is new."""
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


def check_latest(folder: Path, home: Path, binding: Binding, key: Ed25519PublicKey) -> str:
    """Refuse a folder that is behind what its approval has sent. Returns the recorded head."""
    spent_on = _runs_of(binding.nonce, Budget(home / BUDGET_FILE).runs(), home)
    run = binding.run or next(iter(spent_on), None)
    if run is None:
        return ""
    record = _record(folder, home, run, binding)
    if record.head and record.head not in _heads(folder / LEDGER_FILE, key):
        raise _behind(folder, run, record)
    return record.head


def bind_to_run(folder: Path, home: Path, run: str) -> Binding:
    """Spend the approval on `run`. `home` is the identity's folder, which lists the runs joined."""
    binding = Binding.read(folder / RUN_FILE)
    with Budget(home / BUDGET_FILE).joining() as runs:
        spent_on = [binding.run] if binding.run else _runs_of(binding.nonce, runs, home)
        if spent_on and run not in spent_on:
            raise InputError(
                f"the approval in {folder} was spent on run {spent_on[0]}, and the coordinator "
                f"offers a second run, {run}; if you agree to it, approve again with another --out"
            )
        path = record_of(home, run)
        if not (spent_on or run in runs or path.exists()):
            Joined(joined.FORMAT, str(folder.resolve()), binding.nonce, "").write(path)
        _record(folder, home, run, binding)
        for path in records_in(home):
            runs.setdefault(path.stem, Joined.read(path).approval)
    if binding.run is None:
        binding = replace(binding, run=run)
        binding.write(folder / RUN_FILE)
    return binding


class Turn:
    """A folder's right to answer in its run. It is lost when a copy of the folder answers."""

    def __init__(self, folder: Path, home: Path, binding: Binding, key: Ed25519PublicKey) -> None:
        self._folder, self._home, self._binding = folder, home, binding
        self._head = check_latest(folder, home, binding, key)

    def advance(self, head: bytes) -> None:
        """Call with the ledger's hash after an answer is in the ledger, and before it leaves."""
        folder, binding, run = self._folder, self._binding, self._binding.run or ""
        with exclusive(self._home):
            record = _record(folder, self._home, run, binding)
            if record.head != self._head:
                raise _behind(folder, run, record)
            record = Joined(joined.FORMAT, str(folder.resolve()), binding.nonce, head.hex())
            record.write(record_of(self._home, run))
        self._head = record.head


def _runs_of(approval: str, runs: dict[str, str], home: Path) -> list[str]:
    """Either the budget or the records would do; each covers for the other's loss."""
    recorded = [(path.stem, Joined.read(path).approval) for path in records_in(home)]
    return [run for run, spent in (*runs.items(), *recorded) if spent == approval]


def _record(folder: Path, home: Path, run: str, binding: Binding) -> Joined:
    path = record_of(home, run)
    if not path.exists():
        raise InputError(
            f"{path} is missing, so nothing shows that {folder} holds all that this site has sent "
            f"in that run; restore it from a backup, {_OR_ANEW}"
        )
    record = Joined.read(path)
    # From a second folder, or an emptied one, the site would not know what it had answered.
    if record.approval != binding.nonce:
        raise InputError(
            f"this identity has already joined run {run} from {record.folder}, under another "
            f"approval than {folder / RUN_FILE}; stop any other process, and give that folder, "
            "as it was, as --out"
        )
    return record


def _heads(ledger: Path, key: Ed25519PublicKey) -> list[str]:
    if not ledger.exists():
        return []
    try:
        header, entries, _ = read_chain(ledger, key)
    except BrokenChainError as error:
        raise InputError(f"{error}; restore the folder's latest state, {_OR_ANEW}") from None
    return [link.hex() for link in links_of(header, entries)]


def _behind(folder: Path, run: str, record: Joined) -> InputError:
    return InputError(
        f"{folder / LEDGER_FILE} is missing answers that this approval has sent in run {run}, "
        f"from {record.folder}, and a copy or an older backup would spend them again; restore "
        f"or give the folder's latest state, {_OR_ANEW}"
    )
