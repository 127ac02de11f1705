"""Generalised linear models: logistic, linear and Poisson regression, by Newton steps over sums."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

import pydantic

from secure_fed.analyses.inference import regression
from secure_fed.analyses.inference.limbs import exact_summand
from secure_fed.methods import Draft, Step, Terms
from secure_fed.plan.analysis import Analysis
from secure_fed.plan.formula_compiler import is_amount
from secure_fed.study.keys.data_keys import Data

_LINKS: dict[str, Literal["identity", "logit", "log"]] = {
    "binomial": "logit",
    "gaussian": "identity",
    "poisson": "log",
}
_TASKS = {"binomial": "classification", "gaussian": "regression", "poisson": "regression"}
_KINDS = {"binomial": "logistic", "gaussian": "linear", "poisson": "Poisson"}


class GlmOptions(regression.RegressionOptions):
    """The study's `[glm]` section."""

    family: Annotated[
        Literal["binomial", "gaussian", "poisson"],
        pydantic.BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name),
    ]
    sites: Literal["fixed", "ignored"] = "fixed"


def _explains_an_amount(draft: Draft) -> bool:
    if isinstance(text := draft["formula"], str) and draft["glm.family"] is None:
        with suppress(ValueError, IndexError):  # `[data]` has not been checked yet
            if (found := is_amount(text, Data.model_validate(draft["data"]))) is not None:
                return found
    return bool(draft["data.task"] == _TASKS["gaussian"])


def _defaults(draft: Draft) -> dict[str, Any]:
    family = "gaussian" if _explains_an_amount(draft) else "binomial"
    shared = regression.defaults(draft, "glm", has_repeats=bool(draft["data.patient"]))
    return shared | {"glm.family": family}


def _conflicts(draft: Draft) -> Iterator[str]:
    options = GlmOptions.model_validate(draft["glm"])
    task = _TASKS[options.family]
    if draft["data.task"] != task:
        yield (
            f"glm.family is {options.family}, which is for data.task = {task!r}; change one of "
            f"them (`secure-fed init --method glm --task {task}` drafts such a study)"
        )
    elif len(classes := draft["data.classes"]) > 2:
        yield (
            f"glm.family is binomial, but {draft['data.label']!r} has {len(classes)} classes; "
            "give a label with two, or set data.task = 'regression' for a count or a measurement"
        )
    yield from regression.conflicts(draft, "glm", options)


def _description(terms: Terms) -> Iterator[str]:
    data, family = terms.data, terms.options.family
    outcome = f"{data.label} = {data.classes[1]}" if family == "binomial" else data.label
    intercepts = "Each site has its own intercept, which stays with it."
    if terms.options.sites == "ignored":
        intercepts = "All sites share one intercept."
    yield f"It is a {_KINDS[family]} regression of {outcome}. {intercepts}"
    yield from regression.description(terms)


def _steps(terms: Terms) -> list[Step]:
    checks = exact_summand("squared_residuals", (1,), len(terms.sites))
    also = "the squared residuals"
    own = terms.options.sites == "fixed"
    return regression.steps(terms, intercept=True, site_baselines=own, checks=checks, also=also)


GLM = Analysis(
    "glm",
    _steps,
    site=f"{__name__}.families:GlmSite",
    coordinator=f"{__name__}.families:GlmSolver",
    title="Regression",
    replayed=True,
    options=GlmOptions,
    defaults=_defaults,
    conflicts=_conflicts,
    warnings=regression.warnings,
    description=_description,
    formula=lambda terms: regression.formula(terms, _LINKS[terms.options.family]),
    tasks=frozenset(_TASKS.values()),
    supports_shared_noise=True,
)
