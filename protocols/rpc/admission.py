"""Who may talk to the coordinator, and how often."""

import logging
import time
from collections.abc import Mapping
from typing import Any, NoReturn

import grpc
from cryptography import x509
from grpc_health.v1 import health, health_pb2

from protocols.identity import Card

Context = grpc.aio.ServicerContext[Any, Any]

CALLS_AT_ONCE = 30
CALLS_A_SECOND = 5
_SECONDS_BETWEEN_WARNINGS = 10

log = logging.getLogger("secure_fed")


class Admission:
    def __init__(self, cards: Mapping[str, Card]) -> None:
        self._cards = {card.certificate: card for card in cards.values()}
        self._allowance = dict.fromkeys(cards, (float(CALLS_AT_ONCE), time.monotonic()))
        self._warned: dict[tuple[str, grpc.StatusCode], float] = {}

    async def admit(self, context: Context) -> str:
        """The caller's name. TLS has checked its key; this checks that the leaf is the pin."""
        leaves: Any = context.auth_context().get("x509_pem_cert", ())
        card = self._cards.get(x509.load_pem_x509_certificate(leaves[0])) if leaves else None
        if card is None or not card.is_current():
            reason = "its certificate is not pinned in the study, or has expired; enrol its card"
            await self.refuse(context, "a stranger", grpc.StatusCode.UNAUTHENTICATED, reason)
        left, then = self._allowance[card.name]
        now = time.monotonic()
        left = min(CALLS_AT_ONCE, left + (now - then) * CALLS_A_SECOND)
        self._allowance[card.name] = (left - 1 if left >= 1 else left), now
        if left < 1:
            reason = f"it makes over {CALLS_A_SECOND} calls a second; slow down"
            await self.refuse(context, card.name, grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        return card.name

    async def refuse(
        self, context: Context, name: str, status: grpc.StatusCode, reason: str
    ) -> NoReturn:
        now = time.monotonic()
        if now >= self._warned.get((name, status), now):  # a flood must not fill the log either
            self._warned[name, status] = now + _SECONDS_BETWEEN_WARNINGS
            log.warning("refused %s: %s", name, reason, extra={"event": "refused", "site": name})
        await context.abort(status, reason)
        raise AssertionError("abort returned")


class Health(health.aio.HealthServicer):
    """The standard health service, behind the same door."""

    def __init__(self, admission: Admission) -> None:
        super().__init__()
        self._admission = admission

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Context) -> Any:  # noqa: N802
        await self._admission.admit(context)
        return await super().Check(request, context)

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Context) -> None:  # noqa: N802
        await self._admission.admit(context)
        await super().Watch(request, context)
