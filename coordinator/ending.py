"""The end of a run: a quorum of sites signs the final model, and then every site is given it."""

from collections.abc import Callable

from secure_fed.coordinator.progress import Progress
from secure_fed.coordinator.transcript import Transcript
from secure_fed.errors import SecureFedError
from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import Finish, ModelSignature, Position, Proposal
from secure_fed.protocols.wire import Outgoing, Payload, RunContext
from secure_fed.transport.link import Link


class Ending:
    """`save` stores `progress`, so that a site that comes late needs no other to be there."""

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
        transcript, signatures = self._transcript, progress.model_signatures
        waiting = [site for site in self._sites if not transcript.has_ledger_head(site)]
        if waiting and len(signatures) < self._threshold:
            self._gather_signatures(model, progress, save)
        quorum = tuple(signatures[site] for site in sorted(signatures))
        finish = Outgoing(Finish(transcript.log.head, quorum), model)
        for _ in self._link.exchange(self._position, dict.fromkeys(waiting, finish)):
            pass  # the transcript keeps each site's signed ledger head
        transcript.end(self._position, model)

    def _gather_signatures(
        self, model: Payload, progress: Progress, save: Callable[[], None]
    ) -> None:
        signatures = progress.model_signatures
        lacking = {site: "silent" for site in self._sites if site not in signatures}
        self._link.gather(self._threshold - len(signatures))
        requests = dict.fromkeys(lacking, Outgoing(Proposal(), model))
        for site, answer in self._link.exchange(self._position, requests):
            if isinstance(answer, Code):
                lacking[site] = answer
            elif answer.message.body == ModelSignature(model.digest()):
                signatures[site] = answer.signed
            else:
                lacking[site] = Code.BAD_MODEL
        save()
        if len(signatures) < self._threshold:
            causes = ", ".join(f"{s}: {why}" for s, why in lacking.items() if s not in signatures)
            raise SecureFedError(
                f"{len(signatures)} sites signed the final model, below the threshold of "
                f"{self._threshold} ({causes}); have them connect, then repeat the command with "
                "--resume"
            )
