"""The real coordinator, with an attacker's half for the method's, and totals of its choosing."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import Tensor

from secure_fed.coordinator.dataset import CoordinatorData
from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.runner import Coordinator
from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.coordinator_driver import RunningSum
from secure_fed.protocols.errors import AttemptFailedError
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.protocols.phases import Total
from secure_fed.threat_models.federation import Federation
from secure_fed.transport.base import MemoryTransport, Transport
from secure_fed.transport.link import Link, Recorder

Forge = Callable[[SumSpec, Total], Total]


class AttackOverError(BaseException):
    """Ends the run, once the attacker has what it wanted or a site has refused."""


class _TamperingLink(Link):
    made: Federation
    forge: Forge

    def conduct(self, running: RunningSum) -> Total:
        try:
            total = super().conduct(running)
        except AttemptFailedError:
            self.made.refusals |= {str(d.reason): None for d in running.machine.blame.dropouts}
            raise AttackOverError from None
        return self.forge(running.machine.spec, total)


def run_tampered(
    made: Federation, half: type, forge: Forge | None = None, target: Tensor | None = None
) -> None:
    """Run the study with this class as the coordinator's half, until it raises `AttackOverError`.

    `forge` is given each total that opens, and returns the one that the coordinator goes on with.
    """

    class Tampering(Coordinator):
        def _link(self, key: Ed25519PrivateKey, transport: Transport, recorder: Recorder) -> Link:
            link = _TamperingLink(made.context, key, transport, recorder)
            link.made, link.forge = made, forge or (lambda spec, total: total)
            link.driver.inexact |= {*made.sites}  # so that its own model goes with each broadcast
            return link

    plan = replace(made.plan, declaration=replace(made.plan.declaration, coordinator=half))
    (made.folder / COORDINATOR).mkdir()
    data = CoordinatorData(None if target is None else target.numpy(), None, "none")
    coordinator = Tampering(made.folder, plan, made.context, data, Monitor())
    with suppress(AttackOverError):
        coordinator.run(made.keys[COORDINATOR], MemoryTransport(made.handlers), durable=False)


def honest_half(made: Federation) -> Any:
    """Return the method's own coordinator class, for an attacker to subclass."""
    return made.plan.declaration.half("coordinator")
