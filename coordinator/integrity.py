"""Before a coordinator goes on with a run: are its files whole, and is its data the same?

One that took a lost file for a fresh start would begin sums that the sites have answered.
The checkpoint and the transcript are compared, to detect truncation or a stale backup.
"""

from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from secure_fed.coordinator.dataset import CoordinatorData
from secure_fed.coordinator.progress import Progress
from secure_fed.coordinator.transcript import TRANSCRIPT_FILE
from secure_fed.data.fingerprint import Fingerprint
from secure_fed.data.rows import UNLABELLED, Rows
from secure_fed.errors import InputError
from secure_fed.ledger.chain import BrokenChainError, read_chain
from secure_fed.ledger.database import has_content
from secure_fed.plan.plan import Plan
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import Start
from secure_fed.storage import CHECKPOINT_FILE

_WAY_BACK = (
    "restore the folder as it was when the coordinator last stopped, or start a new run with "
    "another --out"
)


def check_folder(folder: Path, key: Ed25519PublicKey, progress: Progress, history: History) -> None:
    """Refuse a transcript and a checkpoint that are damaged, or are of different moments.

    `progress` and `history` are the checkpoint's, or are empty if there is none.
    """
    checkpoint, transcript = folder / CHECKPOINT_FILE, folder / TRANSCRIPT_FILE
    if not has_content(transcript):
        if any(step.is_sum for step in progress.steps):
            raise _damaged(transcript, "is missing or empty")
        return
    try:
        entries = read_chain(transcript, key).entries
    except BrokenChainError as error:
        raise InputError(f"{error}; {_WAY_BACK}") from None
    if len(entries) < progress.transcript_entries:
        had = progress.transcript_entries
        raise _damaged(transcript, f"is cut short: it had {had} entries or more")
    starts = [entry for entry in entries if entry.is_a(Start)]
    if not starts:
        return
    if not checkpoint.exists():
        raise _damaged(checkpoint, "is missing")
    if starts[-1].position == progress.rolled_back:
        return
    if starts[-1].round > progress.round or bytes.fromhex(starts[-1].evidence) not in history.heads:
        raise _damaged(checkpoint, f"is older than {transcript}")


def _damaged(path: Path, what: str) -> InputError:
    return InputError(f"{path} {what}; {_WAY_BACK}")


def tie_to_data(progress: Progress, plan: Plan, data: CoordinatorData) -> None:
    """Refuse rows other than those of the run's earlier stages, and record these."""
    if progress.round > plan.rounds:
        return
    target = [data.scored] if data.scored and data.source == "target labels" else []
    if data.target is not None:
        target.append(Rows(data.target, np.full(len(data.target), UNLABELLED)))
    evaluation = [data.scored] if data.scored and data.source == "evaluation set" else []
    for section, source, parts in (
        ("target", plan.target and plan.target.source, target),
        ("evaluation", plan.evaluation.source, evaluation),
    ):
        fingerprint = Fingerprint.of(parts)
        if not progress.steps:
            progress.data[section] = fingerprint
        from_code = isinstance(source, str) or plan.data.reader is not None
        fingerprint.check(progress.data[section], source or section, from_code=from_code)
