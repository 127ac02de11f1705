"""All that a site may be shown, and may contribute, step by step, derived from the study alone.

Both sides lay out each sum from this, and the egress gate lets nothing else out.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from secure_fed.briefing import TARGET_ROWS, Briefing, Field, check_parts, read_parts
from secure_fed.learning.extractor import PREFIX, Tensors
from secure_fed.learning.networks import blueprint
from secure_fed.learning.scores import score_bins
from secure_fed.privacy.releases import evaluation_rounds, update_allowance, weighting_rounds
from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.backends import backend_for, for_groups
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import Layout, Segment, steps_per_site
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import Position
from secure_fed.protocols.pods import Groups, form_groups
from secure_fed.protocols.wire import MAX_ENVELOPE, RunContext
from secure_fed.schema.settings import Settings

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
    fields: tuple[Field, ...] = ()  # of its broadcast
    # A step of the same round whose sum history must have. Its survivors form any groups.
    after: str | None = None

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
    target = _target_fields(settings)
    agreement = Step(
        "agreement",
        "how often each site's new model agrees with confident predictions",
        (Segment("agreement", (1,), 1.0),),
        rounds=weighting,
        fields=target,
        after="scores" if target else None,
    )
    match settings.method:
        case "fedavg":
            steps = [update]
        case "copa-dg":
            steps = [replace(update, kept=("head",))]
        case "copa":
            sites, meaning = len(settings.sites), "the sum of the sites' agreements"
            total = Field(
                "agreement_total", meaning, "notes", (1,), "float64", 0, sites, after="agreement"
            )
            steps = [agreement, replace(update, kept=("head",), fields=(*target, total))]
            if shared := shared_target_rows(settings):
                scores = Segment("scores", (shared, classes), 1.0)
                meaning = "predictions on the shared target"
                steps.insert(0, Step("scores", meaning, (scores,), fields=target[:1]))
        case "gala":
            centroids = Segment("centroids", (classes, width), 1.0)
            blocks = tuple(replace(head, name=name) for name in GROUP_HEADS)
            steps = [
                Step("centroids", "unit-length class centroids", (centroids,), rounds=weighting),
                Step("update", "changes to the extractor", extractor, fields=_gala_notes(settings)),
                Step(
                    "heads", "changes to the head, in two groups", (head,), blocks, after="update"
                ),
            ]
    if scored := evaluation_rounds(settings):
        exact = steps_per_site(len(settings.sites))
        counts = [Segment("confusion", (classes, classes), exact)]
        if classes == 2:
            counts.append(Segment("score_histogram", (2, score_bins(settings)), exact))
        steps.append(
            Step("evaluation", "counts of outcomes on held-out rows", tuple(counts), rounds=scored)
        )
    model = _model_fields(settings)
    return tuple(replace(step, fields=(*model, *step.fields)) for step in steps)


def _model_fields(settings: Settings) -> tuple[Field, ...]:
    head, shared = (len(settings.data.classes), _width(settings) + 1), "the shared model"
    fields = [
        Field(s.name, shared, "model", s.shape, low=0 if "running_var" in s.name else -math.inf)
        for s in _extractor_segments(settings, 1)
    ]
    fields.append(Field("head", shared, "model", head))
    if settings.method in ("copa", "copa-dg"):
        fields.append(Field("initial_head", "where every site's head began", "model", head))
    if settings.method == "copa":
        fields.append(Field("target_head", "trained on the target", "model", head, optional=True))
    return tuple(fields)


def _target_fields(settings: Settings) -> tuple[Field, ...]:
    """The shared target's rows, and then their labels."""
    data, rows = settings.data, shared_target_rows(settings)
    if not rows:
        return ()
    x = Field(TARGET_ROWS, "the target's own rows", "target", (rows, *data.input_shape))
    labels = Field("pseudo_labels", "predictions for them", "notes", (rows,), "int64")
    return (
        replace(x, dtype="uint8" if data.kind == "images" else "float32", by_target_row=True),
        replace(labels, low=-1, high=len(data.classes) - 1, by_target_row=True, after="scores"),
    )


def _gala_notes(settings: Settings) -> tuple[Field, ...]:
    classes = len(settings.data.classes)
    shape = (classes, _width(settings))
    centroids = Field("target_centroids", "the target's class centroids", "notes", shape, "float64")
    score = Field("mean_score", "the sites' mean likeness to the target", "notes", (), "float64")
    return (
        replace(centroids, unit_rows=True, after="centroids"),
        replace(score, low=-classes, high=classes, after="centroids"),
    )


def shared_target_rows(settings: Settings) -> int:
    """The most target rows that go to the sites: none, unless COPA is told that they are public."""
    return (settings.target.rows or 0) if settings.target and settings.shares_target else 0


def broadcast_fields(settings: Settings) -> dict[str, tuple[tuple[int, ...], int, str]]:
    """All that the coordinator may broadcast: name -> (largest shape, bytes, meaning)."""
    return {
        declared.name: (declared.shape, declared.nbytes, declared.meaning)
        for step in steps_of(settings)
        for declared in step.fields
    }


def largest_request(settings: Settings) -> int:
    """More bytes than any honest request has: the model, heads, a shared target or a total."""
    data = settings.data
    model = sum(segment.size for segment in _extractor_segments(settings, 1))
    heads = 8 * len(data.classes) * (_width(settings) + 1)
    row, front = math.prod(data.input_shape), blueprint(data, settings.model).front.state_dict()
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


@dataclass(frozen=True)
class PlannedSum:
    step: Step
    spec: SumSpec
    backend: Backend
    groups: Groups | None
    opened: Mapping[str, tuple[str, ...]]  # the round's earlier sums in history -> survivors

    def briefing(self, broadcast: Broadcast) -> Briefing:
        """Raises `ViolationError` unless the broadcast is exactly what the step declares."""
        parts = read_parts(broadcast)
        check_parts(parts, [field for field in self.step.fields if field.is_due(self.opened)])
        return self.unchecked(broadcast, parts)

    def unchecked(self, broadcast: Broadcast, parts: Mapping[str, Tensors]) -> Briefing:
        return Briefing(
            round=self.spec.position.round,
            model=parts["model"],
            model_digest=broadcast.digests["model"],
            notes=parts["notes"],
            target=parts.get("target", {}).get(TARGET_ROWS),
            groups=self.groups,
            opened=self.opened,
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

    def opened(self, round_: int, history: History) -> dict[str, tuple[str, ...]]:
        """The survivors of each of a round's steps that history has."""
        return {
            self.step(link.position).name: history.survivors(link)
            for link in history.links[-len(self.steps) :]
            if link.position.round == round_
        }

    def plan(
        self, position: Position, broadcast: Broadcast, history: History | None = None
    ) -> PlannedSum:
        history = history or History(self._context)
        step, sites = self.step(position), self._context.sites
        aggregation, opened = self._settings.aggregation, self.opened(position.round, history)
        if step.after and step.after not in opened:
            raise ViolationError(Code.BAD_HISTORY, f"history lacks this round's {step.after} sum")
        groups = None
        if step.by_group and step.after:
            present = set(opened[step.after])
            groups = form_groups(sites, present, self._settings.seed, position.round)
        layout = Layout(step.by_group if groups else step.segments, len(sites))
        bound = history.bind(broadcast.digest)
        spec = SumSpec(self._context, position, layout, aggregation.threshold, bound)
        if groups:
            backend = backend_for(for_groups(aggregation.backend))
            return PlannedSum(step, replace(spec, admits=groups.admits), backend, groups, opened)
        return PlannedSum(step, spec, self._backend, None, opened)
