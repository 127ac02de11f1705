"""Which sites signed a run's final model."""

from collections.abc import Sequence

from secure_fed.app.review.logs import Log
from secure_fed.coordinator.transcript import EARLY_END
from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.history import check_model_proof
from secure_fed.protocols.messages import COORDINATOR, Finish, ModelSignature, Signed


def signers_in_ledger(ledger: Log, number: int) -> tuple[str, ...]:
    """Of the model that the ledger head at `number` answers."""
    finish = ledger.evidence(number, COORDINATOR)
    assert isinstance(finish.body, Finish)
    return _signers(ledger, number, finish.payload, finish.body.signatures, bool(finish.body.early))


def signers_in_transcript(transcript: Log, number: int) -> tuple[str, ...]:
    """Of the model that the end at `number` names. A faulty site may have signed another."""
    model = bytes.fromhex(transcript.entries[number - 1].sha256)
    signatures = [
        transcript.envelope(earlier)
        for earlier, entry in enumerate(transcript.entries[:number], 1)
        if entry.kind == "ModelSignature"
        and transcript.evidence(earlier, entry.sender).body == ModelSignature(model)
    ]
    is_early = (EARLY_END, ()) in transcript.entries[number - 1].shapes
    return _signers(transcript, number, model, signatures, is_early)


def _signers(
    log: Log, number: int, model: bytes, signatures: Sequence[Signed], is_early: bool
) -> tuple[str, ...]:
    if not signatures and not log.needs_quorum:
        return ()
    try:
        return check_model_proof(
            log.context, model, signatures, 0 if is_early else log.plan.aggregation.threshold
        )
    except ViolationError as error:
        raise log.broken(number, f"records a model that no quorum signed ({error})") from None
