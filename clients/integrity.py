"""Before a site goes on with a run: are its files whole, and of the same moment?

A site that took a lost file for a fresh start would answer a sum twice, or spend its ε again.
The ledger, the state and the privacy account each bear witness to the others.
"""

import json
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from secure_fed.clients.dataset import SiteData
from secure_fed.clients.gate import LEDGER_FILE
from secure_fed.clients.progress import STATE_FILE
from secure_fed.clients.state import SiteState
from secure_fed.data.fingerprint import Fingerprint
from secure_fed.errors import InputError
from secure_fed.ledger.chain import BrokenChainError, Entry, read_chain
from secure_fed.plan.plan import Plan
from secure_fed.privacy.account import Account, account_for
from secure_fed.protocols.messages import Position

_WAY_BACK = (
    "restore the folder as it was when this site last stopped; without such a copy, the site "
    "must stay out of this run, and can join a new one with another --out"
)


def check_folder(
    folder: Path, plan: Plan, name: str, key: Ed25519PublicKey, *, joined: bool
) -> None:
    """`joined` says that the site has been in touch with this run, and so has made its files."""
    state, ledger = SiteState(folder), folder / LEDGER_FILE
    has_ledger = ledger.exists() and ledger.stat().st_size > 0
    if not has_ledger:
        if state.position.round or state.ledger_entries or (joined and not state.path.exists()):
            raise _damaged(ledger, "is missing or empty")
        return
    try:
        entries = read_chain(ledger, key)[1]
    except BrokenChainError as error:
        raise InputError(f"{error}; {_WAY_BACK}") from None
    if len(entries) < state.ledger_entries:
        raise _damaged(ledger, f"is cut short: it had {state.ledger_entries} entries or more")
    answered = [Position(e.round, e.step) for e in entries if e.kind != "Refusal"]
    sat_out = sum("sitting-out" in entry.fields for entry in entries if entry.kind == "Refusal")
    if not state.path.exists() and (answered or sat_out):
        raise _damaged(folder / STATE_FILE, "is missing")
    if max(answered, default=state.position) > state.position:
        raise _damaged(folder / STATE_FILE, f"is older than {ledger}")
    if account := account_for(folder, plan, name):
        _check_account(folder, account, entries)


def _check_account(folder: Path, account: Account, entries: list[Entry]) -> None:
    if not account.path.exists() and any(entry.kind in ("Keys", "PairKey") for entry in entries):
        raise _damaged(account.path, "is missing")
    recorded = [entry.dp_mechanism for entry in entries if entry.dp_mechanism != "none"]
    spent = {record["release"]: record["count"] for record in account.so_far()}
    if recorded and any(r["count"] > spent.get(r["release"], 0) for r in json.loads(recorded[-1])):
        raise _damaged(account.path, f"is older than {folder / LEDGER_FILE}")


def _damaged(path: Path, what: str) -> InputError:
    return InputError(f"{path} {what}; {_WAY_BACK}")


def tie_to_data(folder: Path, plan: Plan, data: SiteData, source: Path | str) -> None:
    """Refuse rows other than those of the run's earlier steps, and record these."""
    state = SiteState(folder)
    if state.ended or state.position.round > plan.rounds:
        return
    fingerprint = Fingerprint.of([data.train, data.held_out])
    if state.position.round:
        from_code = isinstance(source, str) or plan.data.reader is not None
        fingerprint.check(state.data, source, from_code=from_code)
    if state.data is None or not state.position.round:
        state.data = fingerprint
        state.save()
