"""Generalised linear models: logistic, linear and Poisson regression, by Newton steps over sums."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

import pydantic

from secure_fed.analyses.inference import regression
from secure_fed.analyses.inference.diagnostics import FEWEST_RANDOM_SITES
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
_RANDOM_ROUNDS = 25  # the fit stops well before, unless a variance is hard to find
_KINDS = {"binomial": "logistic", "gaussian": "linear", "poisson": "Poisson"}


class GlmOptions(regression.RegressionOptions):
    """The study's `[glm]` section."""

    family: Annotated[
        Literal["binomial", "gaussian", "poisson"],
        pydantic.BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name),
    ]
    sites: Literal["fixed", "random", "ignored"] = "fixed"


def _explains_an_amount(draft: Draft) -> bool:
    if isinstance(text := draft["formula"], str) and draft["glm.family"] is None:
        with suppress(ValueError, IndexError):  # `[data]` has not been checked yet
            if (found := is_amount(text, Data.model_validate(draft["data"]))) is not None:
                return found
    return bool(draft["data.task"] == _TASKS["gaussian"])


def _defaults(draft: Draft) -> dict[str, Any]:
    family = "gaussian" if _explains_an_amount(draft) else "binomial"
    shared = regression.defaults(draft, "glm", has_repeats=bool(draft["data.patient"]))
    if draft["glm.sites"] == "random":
        shared["rounds"] = _RANDOM_ROUNDS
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
    if options.sites == "random" and (cause := _against_random(draft, options)):
        yield f'glm.sites is "random", which {cause}; set it to "fixed"'


def _against_random(draft: Draft, options: GlmOptions) -> str | None:
    if draft.private:
        return "ties each row to the others at its site, and so has no form under DP"
    if draft["weights"] or options.ridge:
        return f"takes no {'ridge penalty' if options.ridge else 'weights'}"
    if options.errors == "robust":
        return (
            "has no robust errors, and so takes each row as a patient (if each is, set "
            'glm.errors = "model")'
        )
    if len(draft["sites"]) < FEWEST_RANDOM_SITES and draft["privacy.min_cell"] > 1:
        return (
            f"needs {FEWEST_RANDOM_SITES} sites or more, since with fewer its results can be "
            "solved for each site's own intercept"
        )
    return None


def _description(terms: Terms) -> Iterator[str]:
    data, family = terms.data, terms.options.family
    outcome = f"{data.label} = {data.classes[1]}" if family == "binomial" else data.label
    intercepts = "Each site has its own intercept, which stays with it."
    if terms.options.sites == "ignored":
        intercepts = "All sites share one intercept."
    elif terms.options.sites == "random":
        intercepts = "The sites' intercepts are random. Only their mean and variance are published."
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
