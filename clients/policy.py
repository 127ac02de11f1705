"""A site's own limits on what any study may take from it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from string import digits
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from secure_fed.errors import InputError
from secure_fed.plan.evaluation import HELD_OUT_STEPS
from secure_fed.plan.plan import Plan
from secure_fed.plan.schedule import PlannedSum
from secure_fed.plan.steps import EVALUATION
from secure_fed.protocols.backends import DEFAULT, PROTECTED
from secure_fed.protocols.messages import MIN_SITES
from secure_fed.protocols.pods import smallest_pod
from secure_fed.study.checks import explain
from secure_fed.study.keys.section import KeySection
from secure_fed.study.toml_file import read_toml
from secure_fed.upgrade.studies import upgrade_policy

if TYPE_CHECKING:
    Protected = str
else:
    Protected = Literal[PROTECTED]  # no policy can allow a back end that shows an upload

# An ε means little without its δ: noise for ε = 1 at δ = 0.9 can give ε = 12.9 at δ = 1e-5.
_DELTA_OF_MAX_EPSILON = 1e-5
_DELTA_OF_ANY_EPSILON = 1e-3
MAX_TRAINING_EPSILON = 10.0  # above it, training counts as having no DP


class Policy(KeySection):
    """The keys of a `--policy` file. A site without one has these defaults."""

    format: Literal[2] = 2
    methods: list[str] | None = None  # None: any that needs no entry point
    backends: list[Protected] = Field(default=[DEFAULT])
    steps: list[str] | None = None
    min_threshold: int | Literal["all"] = "all"
    training_without_dp: bool = False
    min_cell: Annotated[int, Field(ge=1)] = 10
    max_weight_ratio: Annotated[float, Field(ge=1)] = 4.0
    max_epsilon: Annotated[float, Field(gt=0)] | None = None
    max_delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    shared_noise: bool = False
    min_colluders: Annotated[int, Field(ge=0)] = 1
    max_refusals: Annotated[int, Field(ge=0)] = 3
    plugins: list[str] = Field(default=[])

    @field_validator("min_threshold", mode="before")
    @classmethod
    def _check_threshold(cls, given: object) -> object:
        if given != "all" and not (type(given) is int and given >= MIN_SITES):
            raise PydanticCustomError("threshold", 'it should be "all", or a number from 3 up')
        return given

    @property
    def delta_limit(self) -> float:
        """The highest δ allowed. Its default is stricter if the policy also limits ε."""
        default = _DELTA_OF_MAX_EPSILON if self.max_epsilon else _DELTA_OF_ANY_EPSILON
        return self.max_delta or default

    def admit_method(self, name: str) -> None:
        """Refuse another package's method unless it is listed. Call it before loading the code."""
        if name not in (*(self.methods or ()), *self.plugins):
            raise InputError(
                f"this site's policy does not allow the method {name}, which is code from another "
                "package; if you trust it, list it under methods in the --policy file"
            )

    def check_plugins(self, plugins: Mapping[str, str]) -> None:
        """Refuse plug-ins that are not listed. Call it before compiling a plan loads them."""
        refused = [
            f"this site's policy does not allow {key} {name!r}, which is code; if you have "
            "installed it and trust it, list it under plugins in the --policy file"
            for key, name in plugins.items()
            if name not in self.plugins
        ]
        if refused:
            raise InputError(*refused)

    def check(self, plan: Plan) -> None:
        """Refuse at the start a study that the gate would stop later."""
        self.check_plugins(plan.plugins)
        steps, backends = [step.name for step in plan.steps], {b.name for b in plan.backends}
        if found := list(self._objections(plan, backends, steps)):
            raise InputError(*(f"{line}; change the study, or the --policy file" for line in found))

    def check_privacy(self, plan: Plan, site: str) -> None:
        """Refuse training with too little DP, and an ε or a δ above this policy's."""
        epsilon = plan.epsilon_of(site)
        trains = plan.declaration.policy_key == "training_without_dp"
        is_unchecked = plan.checks_totals and not plan.is_replayed
        if (
            (trains or is_unchecked)
            and epsilon > MAX_TRAINING_EPSILON
            and not self.training_without_dp
        ):
            how = f"at ε = {epsilon:g}" if plan.private else "without differential privacy"
            what = "training" if trains else f"the method {plan.method}"
            why = "a crafted broadcast could" if plan.unchecked else "the sums and the model can"
            raise InputError(
                f"this site's policy does not allow {what} {how}, since {why} then leak its rows; "
                f"ask for privacy.epsilon of {MAX_TRAINING_EPSILON:g} or less or, if you accept "
                "that, set training_without_dp = true in the --policy file"
            )
        if self.max_epsilon and epsilon > self.max_epsilon:
            raise InputError(
                f"this site's policy does not allow ε = {epsilon:g}; "
                f"ask for privacy.epsilon, or sites.{site}.epsilon, of {self.max_epsilon:g} or less"
            )
        if plan.private and plan.privacy.delta > self.delta_limit:
            raise InputError(
                f"this site's policy does not allow δ = {plan.privacy.delta:g}; ask for "
                f"privacy.delta of {self.delta_limit:g} or less, or raise max_delta in the "
                "--policy file"
            )

    def objection_to(self, plan: Plan, planned: PlannedSum) -> str | None:
        """Return the policy's first objection to this sum, or None if it allows the sum."""
        return next(self._objections(plan, {planned.backend.name}, [planned.step.name]), None)

    def _objections(self, plan: Plan, backends: set[str], steps: list[str]) -> Iterator[str]:
        aggregation, refuses = plan.aggregation, "this site's policy does not allow"
        for method in dict.fromkeys(each.plan.method for each in plan.members) or [plan.method]:
            if self.methods is not None and method not in self.methods:
                yield f"{refuses} the method {method}"
        for backend in sorted(backends - set(self.backends)):
            yield f"{refuses} the back end {backend}, which is not among its backends"
        for step in steps:
            names = {step, EVALUATION} if step in HELD_OUT_STEPS else {step}
            names |= (
                {step.rstrip(digits).removesuffix("_")} if plan.members else set()
            )  # `newton_2`
            if self.steps is not None and names.isdisjoint(self.steps):
                yield f"{refuses} the step {step}"
        least = len(plan.sites) if self.min_threshold == "all" else self.min_threshold
        if aggregation.threshold < least:
            yield (
                f"{refuses} a threshold of {aggregation.threshold}, below {least} "
                f"(min_threshold = {json.dumps(self.min_threshold)})"
            )
        if plan.has_groups and (pod := smallest_pod(list(plan.sites))) < least:
            yield (
                f"{refuses} sums over groups of as few as {pod} sites, below {least} "
                f"(min_threshold = {json.dumps(self.min_threshold)})"
            )
        has_cells = plan.declaration.policy_key == "min_cell" or plan.evaluation.holdout > 0
        if has_cells and not plan.private and plan.privacy.min_cell < self.min_cell:
            yield (
                f"{refuses} privacy.min_cell of {plan.privacy.min_cell}, below its min_cell of "
                f"{self.min_cell}"
            )
        if plan.shares_noise and not self.shared_noise:
            yield f"{refuses} shared noise, which trusts other sites, without shared_noise = true"
        if plan.shares_noise and plan.privacy.colluders < self.min_colluders:
            yield (
                f"{refuses} privacy.colluders of {plan.privacy.colluders}, "
                f"below its min_colluders of {self.min_colluders}"
            )
        if aggregation.max_weight_ratio > self.max_weight_ratio:
            yield (
                f"{refuses} a weight ratio of {aggregation.max_weight_ratio:g}, "
                f"above {self.max_weight_ratio:g}"
            )


def refuse_emptied(path: Path | None) -> None:
    """Refuse an empty policy file, which is valid TOML and would give the defaults unasked."""
    if path is not None and path.is_file() and not path.read_bytes().strip():
        raise InputError(
            f"{path} is empty; restore it from a backup, or leave out --policy for the defaults"
        )


def load_policy(path: Path | None) -> Policy:
    """Read a policy file, or return the default policy if there is no `path`."""
    if path is None:
        return Policy()
    upgrade_policy(document := read_toml(path, "policy"))
    try:
        return Policy.model_validate(document)
    except ValidationError as error:
        lines = (explain(details, Policy, "policy") for details in error.errors())
        raise InputError(*(f"{path}: {line}" for line in lines)) from None
