"""The declaration of a method that trains a network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from secure_fed.plan.declaration import Declaration
from secure_fed.plan.evaluation import evaluation_steps
from secure_fed.plan.model_checks import model_conflicts
from secure_fed.plan.steps import Field, Step
from secure_fed.plan.terms import Terms
from secure_fed.study.keys.backbones import DINOV2, RESNETS
from secure_fed.study.keys.settings import NETWORK_SECTIONS, Settings
from secure_fed.tasks import task_of


@dataclass(frozen=True, kw_only=True)
class Method(Declaration):
    """The declaration of a method. Pass it to `register_method`, and a study can then name it.

    Attributes:
        name: The value of a study's `method` key.
        steps: A function of the study's `Terms` that returns one round's `Step`s, in order.
        site: A subclass of `SiteMethod`. Give it as "module:Class" to keep torch out of `plan`.
        coordinator: A subclass of `CoordinatorMethod`, which may be given in the same way.
        title: What reports call the method. The default is `name`.
        options: A subclass of `Options`, for the method's own section of a study.
        section: The name of that section. The default is `name`.
        defaults: A function of the `Draft` that returns the method's defaults, by dotted key.
        conflicts: A function of the `Draft` that yields each problem, as "cause; fix".
        ignores: A function of the `Draft` that yields unread keys, which the digest leaves out.
        warnings: A function of the `Terms` that yields what is revealed beyond the declared sums.
        description: A function of the `Terms` that yields sentences for the page that sites sign.
        model_fields: A function of the `Terms` that returns further tensors of the shared model.
        formula: A function of the `Terms` that returns the regression that an analysis fits.
        other_columns: A function of the `Terms` that maps columns outside `formula` to their use.
        adapts: A function of the `Terms` that says whether to adapt the head to a target if
            `target.adapt` is unset. It applies to classes, on signals or a frozen network only.
        tasks: The values of `data.task` that the method supports.
        replayed: Set it if the coordinator's stages depend only on the plan and the totals, apart
            from those that are marked `on_target`. Each site then runs them too, and refuses any
            broadcast that differs. Without it, the sites must take each broadcast on trust.
        supports_dp: Set it to False if the method reads `rows.plain`.
        supports_shared_noise: Set it if each step sends exactly what `rows.total` or
            `rows.gradient` returned, at most cut up or reshaped.
        needs_target: Set it if the coordinator's code uses the target's rows.
        may_share_target: Set it if the method honours `target.share`.
        can_continue: Set it to False if `model.start_from` cannot supply the first model.
        image_norm: The default `model.norm` for images.
        network: Set it to False for an analysis, whose classes derive from `SiteHalf` and
            `CoordinatorHalf`. It gets a table's values in their own units, with no row held out.

    Examples:
        >>> def steps(terms):
        ...     return [Step("update", sums=terms.model_changes, releases=[terms.local_training])]
        >>> Method("mine", steps, "my_package:Site", "my_package:Coordinator").tasks
        ('classification',)
    """

    sections, policy_key, verb = NETWORK_SECTIONS, "training_without_dp", "trained"
    scales_values, holds_out_rows, sends_results = True, True, False

    network: bool = True
    can_continue: bool = True
    adapts: Callable[[Terms], bool] = lambda terms: False

    def study_conflicts(self, settings: Settings) -> Iterator[str]:
        if settings.target and settings.target.adapt and not task_of(settings.data).has_classes:
            yield "target.adapt relabels the target for a network's head of classes; remove it"
        yield from model_conflicts(settings)

    def unused_keys(self, settings: Settings, *, is_built_in: bool) -> Iterator[str]:
        model = settings.model
        if settings.evaluation.holdout == 0:
            yield "privacy.evaluation_share"
        if settings.private or not task_of(settings.data).has_classes:
            yield "training.balance_classes"
        if model.name not in RESNETS:
            yield "model.pretraining"
        if model.name != DINOV2:
            yield "model.colour"
        has_statistics = model.extractor or model.norm in ("batch", "hbin", "fixed")
        if not has_statistics or model.freeze == "all":
            yield "aggregation.statistics_bound"
        if not self.needs_target or model.freeze == "all":
            yield "aggregation.max_target_step"
        if is_built_in:  # a user's method may read any key
            if settings.private or settings.evaluation.holdout == 0:
                yield "privacy.min_cell"
            if not self.needs_target:
                yield from ("training.target_batch_size", "training.target_learning_rate")
                yield from ("privacy.refreshes", "privacy.weights_share", "privacy.head_share")

    def all_steps(self, terms: Terms, own: Sequence[Step]) -> list[Step]:
        model = [*_network_fields(terms), *self.own_model(terms)]
        return [replace(s, fields=(*model, *s.fields)) for s in (*own, *evaluation_steps(terms))]

    def does_the_work(self, step: str, main_step: str, *, is_sum: bool) -> bool:
        return step == main_step

    def subject(self, terms: Terms) -> str:
        return terms.model.name

    def work(self, terms: Terms, sites: str, rounds: str) -> str:
        return (
            f"Together, {sites} train one model ({terms.model.name}) that predicts "
            f"{terms.task.outcome}. They use the method {self.name}, for {rounds}."
        )

    def adapts_in(self, terms: Terms) -> bool:
        if terms.target is None or terms.target.adapt is not None:
            return bool(terms.target and terms.target.adapt)
        # A table's classes overlap, so its rows do not show where one ends.
        suits = terms.data.kind != "table" and terms.task.has_classes
        gains = terms.model.freeze == "all" or terms.data.kind == "signals"
        return suits and gains and self.adapts(terms)


def _network_fields(terms: Terms) -> Iterator[Field]:
    for each in terms.model_changes:
        low = 0 if "running_var" in each.name else None
        declared = Field(each.name, "the shared model", each.shape, low=low, part="model")
        # The coordinator adds updates to its own 32-bit copy, so this rounding never accumulates.
        is_halved = terms.aggregation.bits == 16 and each.kind == "update" and each.name != "head"
        yield replace(declared, dtype="float16") if is_halved else declared
