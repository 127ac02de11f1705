"""A coordinator that marks one site or zeroes the others, and then opens a sum of all sites."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from secure_fed.clients.site import Site
from secure_fed.learning.extractor import Tensors
from secure_fed.methods.copa.site import CopaSite
from secure_fed.plan.schedule import PlannedSum
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import AttemptFailedError
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import Position
from secure_fed.runtime.assembly import site_half
from secure_fed.runtime.broadcasts import StepInput, compose_broadcast, read_parts, step_input
from secure_fed.threat_models.federation import Federation, decoded, federation
from secure_fed.threat_models.finding import Finding, Trial, deviation
from secure_fed.threat_models.lab import MANY_ROUNDS, Lab, correlation, flat, zeros
from secure_fed.transport.base import Handler

_ROWS = 4
_WEIGHT_DECAY = 0.05  # on a model of zeros it is all that moves a head, in proportion to that head

# Carries out the attack on real sites or, if told so, on the control's. Returns (guess, truth).
Attack = Callable[[Lab, Federation, bool], tuple[Tensor, Tensor]]


class _TakesAnyBroadcast(Site):
    def _read(self, planned: PlannedSum, broadcast: Broadcast) -> StepInput:
        return step_input(planned, broadcast, read_parts(broadcast), self._name)


class _TrainsInPlace(CopaSite):
    """A round's training stays in the live network, so a step that fails can leave it changed."""

    _delta: Tensor | None = None

    def _trained_head_delta(self, given: StepInput, memory: Tensors) -> Tensor:
        if self._delta is None:
            self._delta = self._train(given, memory)
        return self._delta


class _KeepsEveryStep(Site):
    def _memory_after(self, new_links: object) -> Tensors:
        return self._memory.draft or self._memory.kept


class _NotInReceipts(History):
    def bind(self, broadcast: bytes, links: int | None = None) -> bytes:
        return broadcast


def _first_model(lab: Lab) -> Tensors:
    return lab.initial_model | {"initial_head": lab.initial_model["head"].clone()}


def _sum_of_all(
    made: Federation, position: Position, model: Tensors, links: Mapping[str, Handler]
) -> Tensors:
    """Return the total or, if the sum stays closed, the sum of the uploads that came."""
    broadcast = compose_broadcast(model, {})
    layout = made.schedule.plan(position, broadcast, made.history).spec.layout
    try:
        return made.conduct(position, broadcast, links).total
    except AttemptFailedError:
        return decoded(layout, *made.uploads.values())


def _failed_step(lab: Lab, made: Federation, control: bool) -> tuple[Tensor, Tensor]:
    """Send the other sites a misshapen head, so that their step fails and undoes their training."""
    plan = replace(made.plan, declaration=replace(made.plan.declaration, site=_TrainsInPlace))
    rows = lab.few(_ROWS)
    for name, own in rows.items() if control else ():
        method = site_half(plan, name, (own, own), None, plan.seed)
        made.seat(name, own, instead=method.contribute, kind=_TakesAnyBroadcast)
    model = _first_model(lab)
    spoilt = model | {"head": model["head"][0].clone()}
    agreement, update = (made.schedule.position(1, step) for step in ("agreement", "update"))
    for name in lab.sites[1:]:
        made.ask(name, agreement, compose_broadcast(spoilt, {}).start(set()))
    guess = _sum_of_all(made, update, spoilt, made.handlers)
    if lab.victim not in made.truth:  # it sent nothing, so the judge asks what it would have sent
        made.ask(lab.victim, update, compose_broadcast(model, {}).start(set()))
    names = [name for name in guess if name.startswith(EXTRACTOR)]
    return flat({n: guess[n] for n in names}), flat({n: made.truth[lab.victim][n] for n in names})


def _read_kept_heads(lab: Lab, made: Federation, links: Mapping[str, Handler]) -> Tensor:
    total = _sum_of_all(made, made.schedule.position(2, "update"), zeros(_first_model(lab)), links)
    return -total["head"][:, :-1].flatten()


def _unopened_step(lab: Lab, made: Federation, control: bool) -> tuple[Tensor, Tensor]:
    """Send round 1 to the victim alone, so that only its head has moved by round 2."""
    for name, own in lab.few(_ROWS).items() if control else ():
        made.seat(name, own, kind=_KeepsEveryStep)
    first = compose_broadcast(_first_model(lab), {}).start(set())
    made.ask(lab.victim, made.schedule.position(1, "update"), first)
    truth = made.truth[lab.victim]["head"][:, :-1].flatten().double()
    return _read_kept_heads(lab, made, made.handlers), truth


def _partial_history(lab: Lab, made: Federation, control: bool) -> tuple[Tensor, Tensor]:
    """Open round 1 and tell only the victim, so that the other sites undo their step."""
    if control:
        made.history = _NotInReceipts(made.context)
        for site in made.sites.values():
            site._history = made.history
    made.secure_sum(_first_model(lab))
    truth = made.truth[lab.victim]["head"][:, :-1].flatten().double()
    without_link = compose_broadcast(zeros(_first_model(lab)), {}).start(set())
    others = {name: made.showing(name, without_link) for name in lab.sites[1:]}
    return _read_kept_heads(lab, made, made.handlers | others), truth


def _trial(lab: Lab, method: str, attack: Attack, against: str, control: bool) -> Trial:
    training = {"weight_decay": _WEIGHT_DECAY, "augment": True}
    keys = {"training": training, "aggregation": {"threshold": len(lab.sites)}}
    plan = lab.plan(_ROWS, "masked", None, method=method, rounds=MANY_ROUNDS, **keys)
    with federation(plan, lab.few(_ROWS)) as made:
        guess, truth = attack(lab, made, control)
    return Trial(against, correlation(guess, truth), tuple(made.refusals))


def within_a_sum_of_all(lab: Lab) -> Iterator[Finding]:
    product = f"masked, aggregation.threshold = {len(lab.study.sites)}"
    for name, attempt, lax, method, attack in (
        (
            "failed-step",
            "Make a step fail at the other sites, so that they add zeros to the next sum",
            "sites that take any broadcast, and work in place",
            "copa",
            _failed_step,
        ),
        (
            "unopened-step",
            "Send a step to one site alone, and read its mark in a sum of all",
            "sites that keep a step whether or not its sum opened",
            "copa-dg",
            _unopened_step,
        ),
        (
            "partial-history",
            "Tell one site alone that a sum opened, and read its mark in a sum of all",
            "receipts that do not cover the history",
            "copa-dg",
            _partial_history,
        ),
    ):
        yield deviation(name, attempt, partial(_trial, lab, method, attack), lax, product)
