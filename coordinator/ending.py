"""The end of a run: a quorum of sites signs the final model, and then every site is given it.

When a run ends early, the sites that are left sign and get the last model, however few they are.
"""

from collections.abc import Callable

from secure_fed.coordinator.progress import Progress
from secure_fed.coordinator.transcript import Transcript
from secure_fed.errors import SecureFedError
from secure_fed.protocols.blame import SILENT
from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import MAX_ATTEMPTS, Finish, ModelSignature, Position, Proposal
from secure_fed.protocols.wire import Outgoing, Payload, RunContext
from secure_fed.transport.link import Link


class Ending:
    """The two exchanges that end a run, at the `position` after its last sum."""

    def __init__(
        self,
        context: RunContext,
        position: Position,
        threshold: int,
        link: Link,
        transcript: Transcript,
    ) -> None:
        self._sites, self._position, self._threshold = context.sites, position, threshold
        self._link, self._transcript = link, transcript

    def deliver(self, model: Payload, progress: Progress, save: Callable[[], None]) -> None:
        """Have the model signed, and send it to each site that lacks it.

        `save` stores `progress`, so that a site that comes late needs no other to be there.
        """
        transcript, signatures, early = (
            self._transcript,
            progress.model_signatures,
            progress.early_end,
        )
        waiting = [site for site in self._sites if not transcript.has_ledger_head(site)]
        is_given = len(waiting) < len(self._sites)
        if waiting and len(signatures) < self._threshold and not (early and is_given):
            self._gather_signatures(model, progress, save)
        quorum = tuple(signatures[site] for site in sorted(signatures))
        finish = Outgoing(Finish(transcript.log.head, quorum, early), model)
        for _ in self._link.exchange(self._position, dict.fromkeys(waiting, finish)):
            pass  # the transcript keeps each site's signed ledger head
        transcript.end(self._position, model, is_early=bool(early))

    def _gather_signatures(
        self, model: Payload, progress: Progress, save: Callable[[], None]
    ) -> None:
        signatures, early = progress.model_signatures, progress.early_end
        for _ in range(MAX_ATTEMPTS):
            lacking = {site: SILENT for site in self._sites if site not in signatures}
            self._link.gather(0 if early else self._threshold - len(signatures), lacking)
            requests = dict.fromkeys(lacking, Outgoing(Proposal(early), model))
            for site, answer in self._link.exchange(self._position, requests):
                if isinstance(answer, Code):
                    lacking[site] = answer
                elif answer.message.body == ModelSignature(model.digest()):
                    signatures[site] = answer.signed
                    del lacking[site]
                else:
                    lacking[site] = Code.BAD_MODEL
            save()
            if early or len(signatures) >= self._threshold:
                return
            if self._threshold < len(self._sites) or set(lacking.values()) != {SILENT}:
                break
        causes = ", ".join(f"{site}: {why}" for site, why in lacking.items())
        raise SecureFedError(
            f"{len(signatures)} sites signed the final model, below the threshold of "
            f"{self._threshold} ({causes}); have them connect, then repeat the command with "
            "--resume"
        )
