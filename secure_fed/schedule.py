"""Everything that a site may contribute to a sum, step by step, derived from the study alone.

Both sides lay out each sum from this, and the egress gate lets nothing else out.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import msgspec
from safetensors.torch import load
from torch import Tensor

from protocols.backend import Backend, SumSpec
from protocols.backends import backend_for, for_groups
from protocols.broadcast import Broadcast
from protocols.errors import Code, ViolationError
from protocols.fixed_point import Layout, Segment, steps_per_site
from protocols.messages import Names, Position
from protocols.pods import Groups, form_groups
from protocols.wire import MAX_ENVELOPE, RunContext
from secure_fed.data.read import input_shape
from secure_fed.learning.extractor import PREFIX, Tensors
from secure_fed.learning.networks import blueprint
from secure_fed.learning.scores import score_bins
from secure_fed.learning.tensor_files import pack
from secure_fed.privacy.releases import evaluation_rounds, update_allowance, weighting_rounds
from secure_fed.study.settings import Settings

GROUP_HEADS = ("group_1_head", "group_2_head")


@dataclass(frozen=True)
class Step:
    name: str
    meaning: str
    segments: tuple[Segment, ...]
    # Takes the place of `segments` in a round that has two groups.
    by_group: tuple[Segment, ...] = ()
    # Segments of which a site keeps its own running total over the opened sums.
    kept: tuple[str, ...] = ()
    rounds: tuple[int, ...] | None = None  # None: every round

    def is_due(self, round_: int) -> bool:
        return self.rounds is None or round_ in self.rounds


def steps_of(settings: Settings) -> tuple[Step, ...]:
    """The sums of one round, in order."""
    classes, width = len(settings.data.classes), _width(settings)
    moves = settings.aggregation.update_bound + update_allowance(settings)
    bound = moves * math.sqrt(settings.aggregation.max_weight_ratio)
    extractor = _extractor_segments(settings, bound)
    weighting = weighting_rounds(settings)
    head = Segment("head", (classes, width + 1), bound)
    update = Step("update", "changes to the extractor and the head", (*extractor, head))
    agreement = Step(
        "agreement",
        "how often each site's new model agrees with confident predictions",
        (Segment("agreement", (1,), 1.0),),
        rounds=weighting,
    )
    match settings.method:
        case "fedavg":
            steps = [update]
        case "copa-dg":
            steps = [replace(update, kept=("head",))]
        case "copa":
            steps = [agreement, replace(update, kept=("head",))]
            if shared := shared_target_rows(settings):
                scores = Segment("scores", (shared, classes), 1.0)
                steps.insert(0, Step("scores", "predictions on the shared target", (scores,)))
        case "gala":
            centroids = Segment("centroids", (classes, width), 1.0)
            blocks = tuple(replace(head, name=name) for name in GROUP_HEADS)
            steps = [
                Step("centroids", "unit-length class centroids", (centroids,), rounds=weighting),
                Step("update", "changes to the extractor", extractor),
                Step("heads", "changes to the head, in two groups", (head,), by_group=blocks),
            ]
    if scored := evaluation_rounds(settings):
        exact = steps_per_site(len(settings.sites))
        counts = [Segment("confusion", (classes, classes), exact)]
        if classes == 2:
            counts.append(Segment("score_histogram", (2, score_bins(settings)), exact))
        steps.append(
            Step("evaluation", "counts of outcomes on held-out rows", tuple(counts), rounds=scored)
        )
    return tuple(steps)


def shared_target_rows(settings: Settings) -> int:
    """The most target rows that go to the sites: none, unless COPA is told that they are public."""
    return (settings.target.rows or 0) if settings.target and settings.shares_target else 0


def broadcast_fields(settings: Settings) -> dict[str, tuple[tuple[int, ...], int, str]]:
    """All that the coordinator may broadcast: name -> (largest shape, bytes, meaning)."""
    data, width, rows = settings.data, _width(settings), shared_target_rows(settings)
    head = (len(data.classes), width + 1)
    listed = [(s.name, s.shape, 4, "the shared model") for s in _extractor_segments(settings, 1)]
    listed.append(("head", head, 4, "the shared model"))
    if settings.method in ("copa", "copa-dg"):
        listed.append(("initial_head", head, 4, "where every site's head began"))
    if settings.method == "copa":
        listed.append(("target_head", head, 4, "trained on the target"))
        listed.append(("agreement_total", (1,), 8, "the sum of the sites' agreements"))
        listed.append(("contributors", (), 8, "how many were in that sum"))
    if rows:
        size = 1 if data.kind == "images" else 4
        listed.append(("target rows", (rows, *input_shape(data)), size, "the target's own rows"))
        listed.append(("pseudo_labels", (rows,), 8, "predictions for them"))
    if settings.method == "gala":
        listed.append(("target_centroids", (head[0], width), 8, "the target's class centroids"))
        listed.append(("mean_score", (), 8, "the sites' mean likeness to the target"))
        listed.append(("present", (len(settings.sites),), 16, "who was in the extractor's sum"))
    return {
        name: (shape, size * math.prod(shape), meaning) for name, shape, size, meaning in listed
    }


def largest_request(settings: Settings) -> int:
    """More bytes than any honest request has: the model, heads, a shared target or a total."""
    data = settings.data
    model = sum(segment.size for segment in _extractor_segments(settings, 1))
    heads = 8 * len(data.classes) * (_width(settings) + 1)
    row, front = math.prod(input_shape(data)), blueprint(data, settings.model).front.state_dict()
    values = model + heads + shared_target_rows(settings) * (row + len(data.classes))
    frozen = sum(value.nbytes for value in front.values())  # it comes with the final model
    each = 17 if settings.aggregation.backend == "ckks" else 4
    return each * values + frozen + 2 * MAX_ENVELOPE


def _width(settings: Settings) -> int:
    return blueprint(settings.data, settings.model).width


def _extractor_segments(settings: Settings, bound: float) -> tuple[Segment, ...]:
    module = blueprint(settings.data, settings.model).trained
    stored, statistics = module.state_dict(), settings.aggregation.statistics_bound
    kinds = (module.named_parameters, bound), (module.named_buffers, statistics)
    return tuple(
        Segment(PREFIX + name, tuple(value.shape), limit)
        for named, limit in kinds
        for name, value in named(remove_duplicate=False)
        if name in stored and value.is_floating_point()
    )


def compose_broadcast(
    model: Mapping[str, Tensor],
    notes: Mapping[str, Tensor],
    target: Tensor | None = None,
    present: Iterable[str] = (),
) -> Broadcast:
    """`present` is who was in the round's extractor sum, from which the groups follow."""
    parts = {"model": pack(model), "notes": pack(notes)}
    if target is not None:
        parts["target"] = pack({"x": target})
    if present:
        parts["present"] = msgspec.msgpack.encode(sorted(present))
    return Broadcast(parts)


@dataclass(frozen=True)
class Briefing:
    """A broadcast as a site's half of a method sees it."""

    round: int
    model: Tensors
    model_digest: bytes
    notes: Tensors = field(default_factory=dict)
    target: Tensor | None = None
    groups: Groups | None = None


@dataclass(frozen=True)
class PlannedSum:
    step: Step
    spec: SumSpec
    backend: Backend
    groups: Groups | None

    def briefing(self, broadcast: Broadcast) -> Briefing:
        parts = broadcast.parts
        return Briefing(
            round=self.spec.position.round,
            model=load(parts["model"]),
            model_digest=broadcast.digests["model"],
            notes=load(parts["notes"]),
            target=load(parts["target"])["x"] if "target" in parts else None,
            groups=self.groups,
        )


class Schedule:
    def __init__(self, settings: Settings, context: RunContext) -> None:
        self._settings, self._context = settings, context
        self.steps = steps_of(settings)
        self._backend = backend_for(settings.aggregation.backend)
        self.end = Position(settings.rounds + 1, 0)

    def position(self, round_: int, step: str) -> Position:
        return Position(round_, [known.name for known in self.steps].index(step))

    def step(self, position: Position) -> Step:
        if not (1 <= position.round <= self._settings.rounds and position.step < len(self.steps)):
            raise ViolationError(Code.POLICY, "the study has no such round or step")
        if not self.steps[position.step].is_due(position.round):
            raise ViolationError(Code.POLICY, "the study does not have this step in this round")
        return self.steps[position.step]

    def plan(self, position: Position, broadcast: Broadcast) -> PlannedSum:
        step, sites = self.step(position), self._context.sites
        aggregation = self._settings.aggregation
        groups = None
        if step.by_group and "present" in broadcast.parts:
            try:
                present = msgspec.msgpack.decode(broadcast.parts["present"], type=Names)
            except (msgspec.DecodeError, UnicodeDecodeError):
                raise ViolationError(Code.MALFORMED, "the list of sites cannot be parsed") from None
            groups = form_groups(sites, set(present), self._settings.seed, position.round)
        layout = Layout(step.by_group if groups else step.segments, len(sites))
        spec = SumSpec(self._context, position, layout, aggregation.threshold, broadcast.digest)
        if groups:
            backend = backend_for(for_groups(aggregation.backend))
            return PlannedSum(step, replace(spec, admits=groups.admits), backend, groups)
        return PlannedSum(step, spec, self._backend, None)
