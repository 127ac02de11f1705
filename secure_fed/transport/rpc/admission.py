"""Who may talk to the coordinator, how often, and on how many calls."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import grpc
from cryptography import x509

from secure_fed.protocols.identity import Card
from secure_fed.transport.rpc.handshakes import Handshakes

Context = grpc.aio.ServicerContext[Any, Any]

CALLS_AT_ONCE = 30
CALLS_A_SECOND = 5
OPEN_CALLS = 16
CALLER = "caller-bin"  # the header in which the hub names the certificate that it verified
_SECONDS_FOR_THE_HUBS_FRAME = 5
_SECONDS_BETWEEN_WARNINGS = 10

log = logging.getLogger("secure_fed")


class Allowance:
    """A token bucket: `burst` at once, and then `rate` a second."""

    def __init__(self, burst: int, rate: float) -> None:
        self._burst, self._rate = burst, rate
        self._left, self._then = float(burst), time.monotonic()

    def spend(self) -> bool:
        """Take a token, and return whether there was one."""
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._then) * self._rate)
        self._then, allowed = now, self._left >= 1
        self._left -= allowed
        return allowed


class Admission:
    """Authenticates callers and limits their calls. No party can use up another's allowance."""

    def __init__(self, cards: Mapping[str, Card]) -> None:
        self.pin(cards)
        self.open_calls: Counter[str] = Counter()
        self.handshakes = Handshakes()
        self._warned: dict[tuple[str, grpc.StatusCode], float] = {}

    def pin(self, cards: Mapping[str, Card]) -> None:
        """Admit these parties from now on, and no others."""
        self._cards = {card.certificate: card for card in cards.values()}
        self._allowance = {name: Allowance(CALLS_AT_ONCE, CALLS_A_SECOND) for name in cards}

    def _certificate(self, context: Context) -> x509.Certificate | None:
        leaves: Any = context.auth_context().get("x509_pem_cert", ())
        return x509.load_pem_x509_certificate(leaves[0]) if leaves else None

    async def admit(self, context: Context) -> str:
        """Return the caller's name, or abort if it is not pinned or has made too many calls."""
        self.handshakes.called()
        certificate = self._certificate(context)
        card = self._cards.get(certificate) if certificate else None
        if card is None or not card.is_current():
            reason = "its certificate is not pinned in the study, or has expired; enrol its card"
            await self._turn_away(context, "a stranger", grpc.StatusCode.UNAUTHENTICATED, reason)
        if not self._allowance[card.name].spend():
            reason = f"it makes over {CALLS_A_SECOND} calls a second; slow down"
            await self._turn_away(context, card.name, grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        if self.open_calls[card.name] >= OPEN_CALLS:  # each may hold a window of unread data
            reason = f"it has {OPEN_CALLS} calls open; close some"
            await self._turn_away(context, card.name, grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        self.open_calls[card.name] += 1
        # gRPC's task outlasts the handler for as long as the caller leaves its status unread.
        call = asyncio.current_task()
        assert call is not None
        call.add_done_callback(lambda _: self.open_calls.subtract([card.name]))
        return card.name

    async def _turn_away(
        self, context: Context, name: str, status: grpc.StatusCode, reason: str
    ) -> NoReturn:
        """Refuse a call of which nothing has been read."""
        await self.refuse(context, name, status, reason)

    async def refuse(
        self, context: Context, name: str, status: grpc.StatusCode, reason: str
    ) -> NoReturn:
        now = time.monotonic()
        if now >= self._warned.get((name, status), now):  # a flood must not fill the log either
            self._warned[name, status] = now + _SECONDS_BETWEEN_WARNINGS
            log.warning("refused %s: %s", name, reason, extra={"event": "refused", "site": name})
        await context.abort(status, reason)
        raise AssertionError("abort returned")


class RelayedAdmission(Admission):
    """For a run behind the hub, which has ended TLS. Use it only on a private Unix socket."""

    def _certificate(self, context: Context) -> x509.Certificate | None:
        headers: Any = context.invocation_metadata() or ()
        der = dict(headers).get(CALLER)
        return x509.load_der_x509_certificate(der) if der else None

    async def _turn_away(
        self, context: Context, name: str, status: grpc.StatusCode, reason: str
    ) -> NoReturn:
        """Take the hub's first frame first. If its write fails, gRPC drops the refusal's text."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_FOR_THE_HUBS_FRAME):
                await context.read()
        await self.refuse(context, name, status, reason)
