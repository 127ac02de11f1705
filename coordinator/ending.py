"""The end of a run: a quorum of sites checks and signs the final model, and then all are given it.

When a run ends early, the sites that are left sign and get the last model, however few they are.
"""

from collections.abc import Callable

from secure_fed.coordinator.last_sum import SpoiltTotalError
from secure_fed.coordinator.progress import Progress
from secure_fed.coordinator.transcript import Transcript
from secure_fed.errors import SecureFedError
from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.blame import SILENT
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.common_secret import SecretExchange
from secure_fed.protocols.errors import Code
from secure_fed.protocols.fixed_point import Layout
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import (
    MAX_ATTEMPTS,
    Finish,
    ModelSignature,
    Position,
    Proposal,
    Signed,
)
from secure_fed.protocols.wire import Outgoing, Payload, RunContext
from secure_fed.runtime.replay import FINAL_MODEL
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
        progress: Progress,
    ) -> None:
        self._sites, self._position, self._threshold = context.sites, position, threshold
        self._link, self._transcript, self._progress = link, transcript, progress
        self._spec = SumSpec(context, position, Layout((), len(self._sites)), threshold, b"")

    @property
    def waiting(self) -> list[str]:
        """The sites that do not have the final model yet."""
        return [site for site in self._sites if not self._transcript.has_ledger_head(site)]

    def gather_signatures(
        self, shown: Callable[[], Broadcast], history: History, save: Callable[[], None]
    ) -> None:
        """Have the model in `shown()` signed. Raises `SpoiltTotalError` if it must not be used.

        `save` stores the progress, so that a site that comes late needs no other to be there.
        """
        progress, waiting = self._progress, self.waiting
        signatures, early = progress.model_signatures, progress.early_end
        if not waiting or len(signatures) >= self._threshold:
            return
        if early and len(waiting) < len(self._sites):  # the others were told who had signed
            self._propose(shown(), history, waiting)
            return
        for _ in range(MAX_ATTEMPTS):
            unsigned = [site for site in self._sites if site not in signatures]
            self._link.gather(0 if early else self._threshold - len(signatures), unsigned)
            signed, lacking = self._propose(shown(), history, unsigned)
            signatures |= signed
            refused = list(lacking.values()).count(Code.BAD_TOTAL)
            if progress.accepted_links < len(history.links):
                if refused >= max(1, len(signatures)) or (early and not signatures):
                    raise SpoiltTotalError(was_refused=bool(refused))
                progress.accepted_links += len(signatures) > 1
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

    def _propose(
        self, shown: Broadcast, history: History, sites: list[str]
    ) -> tuple[dict[str, Signed], dict[str, str]]:
        """Return the signatures of those sites that sign, and the reasons of the others."""
        signed, lacking, early = {}, dict.fromkeys(sites, SILENT), self._progress.early_end
        exchange: SecretExchange | None = None
        for is_whole in (False, True):
            requests = {}
            for site in sites:
                held, known = (frozenset(), 0) if is_whole else self._link.driver.held_by(site)
                (parts, payload), past = shown.offer(held), history.since(known)
                secret = exchange.sealed_for(site) if exchange else None
                requests[site] = Outgoing(Proposal(early, parts, past, secret), payload)
            for site, answer in self._link.exchange(self._position, requests):
                if isinstance(answer, Code):
                    lacking[site] = answer
                elif answer.message.body == ModelSignature(shown.digests[FINAL_MODEL]):
                    signed[site] = answer.signed
                else:
                    lacking[site] = Code.BAD_MODEL
            lacking = {site: why for site, why in lacking.items() if site not in signed}
            sites = [
                s for s in lacking if lacking[s] in (Code.MISSING_BROADCAST, Code.MISSING_SECRET)
            ]
            if is_whole or not sites:
                break
            if Code.MISSING_SECRET in lacking.values():
                exchange = self._link.share_secret(self._spec, history)
            lacking |= dict.fromkeys(sites, SILENT)
        return signed, lacking

    def deliver(self, model: Payload) -> None:
        """Send the signed model to each site that lacks it."""
        signatures, early = self._progress.model_signatures, self._progress.early_end
        quorum = tuple(signatures[site] for site in sorted(signatures))
        finish = Outgoing(Finish(self._transcript.log.head, quorum, early), model)
        for _ in self._link.exchange(self._position, dict.fromkeys(self.waiting, finish)):
            pass  # the transcript keeps each site's signed ledger head
