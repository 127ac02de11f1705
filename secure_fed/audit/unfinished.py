"""Tell the log of an unfinished run from one that was cut off, by its party's other files.

Those files are unsigned, so these checks catch damage and a careless forger, but prove nothing.
"""

from secure_fed.audit.logs import Log
from secure_fed.clients.run_store import read_site_progress
from secure_fed.coordinator.progress import read_progress
from secure_fed.storage import CHECKPOINT_FILE

IF_STOPPED = "if the party was stopped as the run ended, let it finish, and audit again"


def check_site_was_going(ledger: Log, *, alone: bool) -> None:
    """Check a ledger that has no end against the site's state.

    `alone` says that there is no transcript to vouch for the ledger's length, so the state must
    show a run in progress.
    """
    state, after = read_site_progress(ledger.path.parent), len(ledger.entries) + 1
    if len(ledger.entries) < state.ledger_entries:
        raise ledger.broken(after, "is cut off: the site's state counts more")
    if not alone:
        return
    if not ledger.entries or not 0 < state.position.round <= ledger.plan.rounds:
        raise ledger.broken(after, f"is cut off: it has no last entry; {IF_STOPPED}")
    # A site saves a draft together with the first entry of its step, so both must be there.
    reached = max(entry.position for entry in ledger.entries)
    if state.draft_broadcast and reached < state.position:
        raise ledger.broken(after, "is cut off: the site's state is further on")


def check_coordinator_was_going(transcript: Log) -> None:
    """Check that the checkpoint exists, and that it is not ahead of the transcript."""
    path, entries = transcript.path.with_name(CHECKPOINT_FILE), transcript.entries
    if not entries or not path.is_file():
        lacks = f"there is no end, and no {path}" if entries else "there is no entry at all"
        raise transcript.broken(len(entries) + 1, f"is cut off: {lacks}")
    progress = read_progress(path)
    summed = max((step.round for step in progress.steps if step.is_sum), default=0)
    if len(entries) < progress.transcript_entries or max(e.round for e in entries) < summed:
        raise transcript.broken(len(entries) + 1, f"is cut off: {path} is further on")
    main = transcript.plan.main_step.name
    has_model = any(step.name == main and not step.failure for step in progress.steps)
    if has_model and progress.round > transcript.plan.rounds:
        raise transcript.broken(len(entries) + 1, f"is cut off: there is no end; {IF_STOPPED}")
