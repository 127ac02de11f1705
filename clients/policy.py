"""A site's own limits on what any study may take from it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field, ValidationError

from secure_fed.errors import InputError
from secure_fed.protocols.backends import for_groups
from secure_fed.schedule import PlannedSum, steps_of
from secure_fed.schema.section import Section
from secure_fed.schema.settings import Method, Settings
from secure_fed.study.checks import explain
from secure_fed.study.study import read_toml

Release = Literal["update", "agreement", "scores", "centroids", "heads", "evaluation"]
Protected = Literal["masked", "ckks"]  # no policy can allow `plain`

# An ε means little without its δ: noise for ε = 1 at δ = 0.9 can give ε = 12.9 at δ = 1e-5.
_DELTA_OF_MAX_EPSILON = 1e-5
_DELTA_OF_ANY_EPSILON = 1e-3


class Policy(Section):
    """The keys of a `--policy` file. A site without one has these defaults."""

    format: Literal[1] = 1
    methods: list[Method] = Field(default=list(get_args(Method)))
    backends: list[Protected] = Field(default=list(get_args(Protected)))
    releases: list[Release] = Field(default=list(get_args(Release)))
    min_threshold: Annotated[int, Field(ge=3)] = 3
    max_weight_ratio: Annotated[float, Field(ge=1)] = 4.0
    max_epsilon: Annotated[float, Field(gt=0)] | None = None
    max_delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    max_refusals: Annotated[int, Field(ge=0)] = 3
    plugins: list[str] = Field(default=[])

    @property
    def delta_limit(self) -> float:
        """`max_delta`, or its default, which is stricter if `max_epsilon` is to mean something."""
        default = _DELTA_OF_MAX_EPSILON if self.max_epsilon else _DELTA_OF_ANY_EPSILON
        return self.max_delta or default

    def check_plugins(self, settings: Settings) -> None:
        """This must pass before anything loads them."""
        refused = [
            f"this site's policy does not allow {key} {name!r}, which is code; if you have "
            "installed it and trust it, list it under plugins in the --policy file"
            for key, name in settings.plugins.items()
            if name not in self.plugins
        ]
        if refused:
            raise InputError(*refused)

    def check(self, settings: Settings) -> None:
        """Refuse at the start a study that the gate would stop later."""
        self.check_plugins(settings)
        steps = [step.name for step in steps_of(settings)]
        backends: set[str] = {settings.aggregation.backend}
        if any(step.by_group for step in steps_of(settings)):
            backends.add(for_groups(settings.aggregation.backend))
        if found := list(self._objections(settings, backends, steps)):
            raise InputError(*(f"{line}; change the study, or the --policy file" for line in found))

    def check_privacy(self, settings: Settings, site: str) -> None:
        """Refuse an ε or a δ above this policy's."""
        if self.max_epsilon and settings.epsilon_of(site) > self.max_epsilon:
            raise InputError(
                f"this site's policy does not allow ε = {settings.epsilon_of(site):g}; "
                f"ask for privacy.epsilon, or sites.{site}.epsilon, of {self.max_epsilon:g} or less"
            )
        if settings.private and settings.privacy.delta > self.delta_limit:
            raise InputError(
                f"this site's policy does not allow δ = {settings.privacy.delta:g}; ask for "
                f"privacy.delta of {self.delta_limit:g} or less, or raise max_delta in the "
                "--policy file"
            )

    def objection_to(self, settings: Settings, planned: PlannedSum) -> str | None:
        return next(self._objections(settings, {planned.backend.name}, [planned.step.name]), None)

    def _objections(
        self, settings: Settings, backends: set[str], steps: list[str]
    ) -> Iterator[str]:
        aggregation, refuses = settings.aggregation, "this site's policy does not allow"
        if settings.method not in self.methods:
            yield f"{refuses} the method {settings.method}"
        for backend in sorted(backends - set(self.backends)):
            yield f"{refuses} the back end {backend}"
        yield from (f"{refuses} the release {step}" for step in steps if step not in self.releases)
        if aggregation.threshold < self.min_threshold:
            yield f"{refuses} a threshold of {aggregation.threshold}, below {self.min_threshold}"
        if aggregation.max_weight_ratio > self.max_weight_ratio:
            yield (
                f"{refuses} a weight ratio of {aggregation.max_weight_ratio:g}, "
                f"above {self.max_weight_ratio:g}"
            )


def refuse_emptied(path: Path | None) -> None:
    """An emptied policy file is valid TOML, and would read as one that sets no limit."""
    if path is not None and path.is_file() and not path.read_bytes().strip():
        raise InputError(
            f"{path} is empty; restore it from a backup, or leave out --policy for the defaults"
        )


def load_policy(path: Path | None) -> Policy:
    """With no `path`, the defaults."""
    if path is None:
        return Policy()
    try:
        return Policy.model_validate(read_toml(path, "policy"))
    except ValidationError as error:
        lines = (explain(details, Policy, "policy") for details in error.errors())
        raise InputError(*(f"{path}: {line}" for line in lines)) from None
