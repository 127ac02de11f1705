"""The declaration of a regression: its keys, its formula and its sums."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import pydantic
from msgspec import structs

from secure_fed.analyses.inference import study
from secure_fed.analyses.inference.diagnostics import DiagnosticPlan, variance_count
from secure_fed.analyses.inference.limbs import exact_summand
from secure_fed.analyses.inference.screening import COUNTED, Screening
from secure_fed.analyses.inference.study import noisy_step, spelt
from secure_fed.errors import InputError
from secure_fed.methods import Draft, Field, Options, Release, Step, Summand, Terms
from secure_fed.plan.formula import MAX_TERMS, Factor, Formula
from secure_fed.plan.view import AnalysisView
from secure_fed.study.keys.data_keys import Data, Label
from secure_fed.study.keys.spelling import doubles, listing, normalise

SPREAD_UNITS = (0.4, 1.0, 0.5, 0.5, 0.25)  # the most that a row adds to each total of `spread`
MOST_SUMS = 12  # that a fit is planned to take

Interaction = Annotated[list[Label], pydantic.Field(min_length=2, max_length=3)]


class RegressionOptions(Options):
    """The keys that every regression's section has."""

    columns: Annotated[list[Label], pydantic.Field(min_length=1)] | None = None
    interactions: Annotated[list[Interaction], pydantic.Field(max_length=MAX_TERMS)] = []
    reference: dict[str, Label] = {}
    offset: Label | None = None
    exposure: Label | None = None
    ridge: Annotated[float, pydantic.Field(ge=0, le=1e9)] = 0.0
    errors: Literal["model", "robust"]


def defaults(draft: Draft, section: str, *, has_repeats: bool) -> dict[str, Any]:
    """Return a regression's defaults. Errors are robust with weights, or repeated patients."""
    is_robust = (has_repeats or draft["weights"] is not None) and not draft.private
    return {
        "rounds": MOST_SUMS - 2 if draft.private else MOST_SUMS - 1,
        f"{section}.errors": "robust" if is_robust else "model",
    }


def conflicts(draft: Draft, section: str, options: RegressionOptions) -> Iterator[str]:
    """Yield what is wrong with the regression's section, given the study's columns."""
    yield from study.threshold_conflicts(draft)
    data = study.data_of(draft)
    found = [f"{section}.{problem}" for problem in _key_problems(options, data)]
    yield from found
    if draft.private and options.errors == "robust":
        yield f"{section}.errors is robust, which is not offered under DP; remove it"
    if not found:
        sizes = {name: len(each) for name, each in _factors(options, data).items()}
        count = sum(math.prod(sizes[n] for n in names) for names in _products(options, data))
        if not 0 < count <= MAX_TERMS:
            yield f"the model has {count} terms; choose 1 to {MAX_TERMS} with {section}.columns"


def _not_terms(options: RegressionOptions) -> dict[str, str | None]:
    """Return the keys that name a column of numbers which gets no coefficient."""
    return {key: getattr(options, key, None) for key in ("offset", "exposure", "entry")}


def _key_problems(options: RegressionOptions, data: Data) -> Iterator[str]:
    offsets = _not_terms(options)
    named = {
        "columns": options.columns or [],
        "interactions": [name for names in options.interactions for name in names],
        "reference": list(options.reference),
    } | {key: [name] for key, name in offsets.items() if name}
    unknown = [(k, n) for k, names in named.items() for n in names if not spelt(n, data.columns)]
    for key, name in unknown:
        yield f"{key} names {name!r:.60}; use one of data.columns: {listing(list(data.columns))}"
    if unknown:
        return
    yield from doubles("columns", map(normalise, named["columns"]))
    yield from doubles(
        "interactions", (":".join(sorted(map(normalise, pair))) for pair in options.interactions)
    )
    for name in dict.fromkeys(named["interactions"]):
        if not spelt(name, _covariates(options, data)):
            yield f"interactions names {name!r}, which is not in the model itself; add it there"
    for key, offset in offsets.items():
        if offset and not data.columns[spelt(offset, data.columns) or ""].range:
            yield f"{key} is {offset!r}, which is no column of numbers; give one with a range"
    for name, category in options.reference.items():
        listed = data.columns[spelt(name, data.columns) or ""].categories
        if listed is None:
            yield f"reference names {name!r}, which has no categories; remove it"
        elif not spelt(category, listed):
            yield f"reference gives {name!r} the category {category!r}; use {listing(listed)}"


def _covariates(options: RegressionOptions, data: Data) -> list[str]:
    """Return the model's columns in name order, since parties may list them in any order."""
    if options.columns:
        return sorted(spelt(name, data.columns) or name for name in options.columns)
    offsets = [name for name in _not_terms(options).values() if name]
    return sorted(name for name in data.columns if not spelt(name, offsets))


def references(options: RegressionOptions, data: Data) -> dict[str, str]:
    """Return the reference category of each categorical column in the model."""
    chosen = {spelt(name, data.columns): category for name, category in options.reference.items()}
    return {
        name: spelt(chosen.get(name, listed[0]), listed) or listed[0]
        for name in _covariates(options, data)
        if (listed := data.columns[name].categories)
    }


def _factors(options: RegressionOptions, data: Data) -> dict[str, list[Factor]]:
    factors = {name: [Factor(name)] for name in _covariates(options, data)}
    for name, reference in references(options, data).items():
        listed = data.columns[name].categories or ()
        factors[name] = [Factor(name, category) for category in listed if category != reference]
    return factors


def _products(options: RegressionOptions, data: Data) -> list[list[str]]:
    both = [[spelt(name, data.columns) or name for name in each] for each in options.interactions]
    return [*([name] for name in _covariates(options, data)), *both]


def formula(terms: Terms, link: Literal["identity", "logit", "log"]) -> Formula:
    """Return the study's formula, with each column's own terms and then the interactions."""
    options, data = terms.options, terms.data
    factors = _factors(options, data)
    products = (itertools.product(*map(factors.__getitem__, n)) for n in _products(options, data))
    offset, exposure = (n and spelt(n, data.columns) for n in (options.offset, options.exposure))
    view = terms.view or AnalysisView()
    own = view.formula or Formula(tuple(itertools.chain.from_iterable(products)), link)
    if own.offset and offset:
        raise InputError(f"formula has an offset, and so has {terms.method}.offset; keep one")
    if (entry := spelt(_not_terms(options)["entry"] or "", data.columns)) and own.entry:
        raise InputError(f"formula has a time of entry, and so has {terms.method}.entry; keep one")
    if own.entry and not data.time:
        raise InputError("formula has a time of entry, which is for the method cox; remove it")
    named = {"offset": own.offset or offset, "exposure": exposure, "entry": own.entry or entry}
    return structs.replace(own, link=link, weights=view.weights, **named)


def steps(
    terms: Terms, *, intercept: bool, site_baselines: bool, checks: Summand, also: str
) -> list[Step]:
    """Declare a fit's steps. Without DP, `newton` sums `checks`, described by `also`."""
    own = terms.formula
    assert own is not None
    if terms.private:
        return _noisy_steps(terms, own, site_baselines=site_baselines)
    sites, count, columns = len(terms.sites), len(own.terms), len(own.columns)
    tests, size = Screening(terms), count + (intercept and not site_baselines)
    kinds = len(study.CELL_KINDS)
    rough = exact_summand("covariances", (math.comb(count + 1, 2),), sites)
    cohort = [
        Summand("flow", (COUNTED,), kind="count"),
        Summand("site_counts", (2,), kind="count"),
        exact_summand("gaps", (2, columns), sites),
        exact_summand("misfits", (columns, kinds), sites),
        exact_summand("moments", (count + 2, 3), sites),
        *tests.within.summands(),
        *tests.shared.summands(),
        *([rough] if tests.is_on else tests.first_summands()),
    ]
    shown = [
        _flags("shown", "which counts of patients passed their tests", COUNTED),
        _flags("shown_gaps", "which counts of missing values passed", 2, columns),
        _flags("hides_gaps", "whether any of those failed"),
        _flags("shown_misfits", "which counts of cells that do not fit passed", columns, kinds),
    ]
    newton = [
        exact_summand("log_likelihood", (1,), sites),
        exact_summand("gradient", (size,), sites),
        exact_summand("hessian", (math.comb(size + 1, 2),), sites),
        exact_summand("fourth_moments", (count,), sites),
        checks,
        *tests.unexplained.summands(),
    ]
    meaning = "the log-likelihood, its gradient and its Hessian, the terms' fourth moments, "
    if terms.options.errors == "robust":
        products = math.comb(count + intercept + 1, 2)
        newton.append(exact_summand("score_products", (products,), sites))
        meaning += "the products of each patient's or row's gradient, "
    if intercept and site_baselines:
        newton.append(exact_summand("pooled", (count + 2,), sites))
        meaning += "the residuals under one intercept for all sites, "
    if variances := variance_count(terms):
        newton.append(
            exact_summand("variance_derivatives", (variances, 2 + variances + size), sites)
        )
        meaning += "the same derivatives in the variance between sites, "
    diagnostics, of_newton = DiagnosticPlan(terms), _newton_fields(terms, tests, count)
    described = (
        "counts of patients, of sites with rows and of missing values, the terms' and the "
        f"outcome's moments, {'their rough covariances, ' * tests.is_on}and tests of each "
        "category's outcomes"
    )
    fit = [
        Step("cohort", described, cohort, fields=shown, rounds=(1,)),
        Step("newton", f"{meaning}and {also}", newton, fields=of_newton),
        *diagnostics.steps(of_newton),
    ]
    if not tests.is_on:
        return fit
    few = f"fewer than {tests.least} patients"
    first = (
        f"tests that show only whether a category or another group has no patients, {few}, or "
        "patients at only one or two sites, and the sites at which gaps take most of its rows"
    )
    last = (
        f"tests that show only whether a term, given the others, rests on {few}, and whether the "
        "sums after the fit would"
    )
    directions = [
        Field("directions", "each term, given the others", (count, count), "float64"),
        Field("whole_directions", "the same, in whole numbers", (count, count), "float64"),
    ]
    remainders = [
        *tests.influence.summands(),
        *tests.combinations.summands(),
        *diagnostics.guards(),
    ]
    return [
        Step("cells", first, tests.first_summands(), rounds=(1,)),
        fit[0],
        Step("influence", last, remainders, fields=directions, rounds=(1,)),
        *fit[1:],
    ]


def _flags(name: str, meaning: str, *shape: int) -> Field:
    return Field(name, meaning, shape, "uint8", high=1)


def _newton_fields(terms: Terms, tests: Screening, count: int) -> list[Field]:
    fields = [
        _flags("coarse", "whether to blur this sum more than usual"),
        Field(
            "most_squares", "the most that a row adds to the fourth moments", (count,), "float64"
        ),
    ]
    if tests.is_on:
        fields.append(Field("most_weight", "the most that a row may weigh", (), "float64"))
    if variances := variance_count(terms):
        meaning = "the variance between sites, and any of the residuals"
        fields.append(Field("variances", meaning, (variances,), "float64", low=0))
    if tests.shared.summands():
        fields.append(_flags("small_pairs", "the pairs of terms to blur", *tests.shared.shape))
    if tests.is_on and (bins := len(terms.data.time_bins)):
        meaning = "the time bins to join, so that each has enough events"
        fields.append(Field("spans", meaning, (bins,), "int64", low=0, high=bins - 1))
    return fields


def baseline_size(data: Data) -> int:
    """Return the size of a site's baseline under DP: a level, and a trend if there are bins."""
    return 2 if len(data.time_bins) > 1 else 1


def _noisy_steps(terms: Terms, own: Formula, *, site_baselines: bool) -> list[Step]:
    levels = baseline_size(terms.data)
    size = len(own.terms) + max(1, len(terms.data.time_bins)) - levels
    cohort = Release("cohort", "counts of rows, and the mean outcome", sensitivity=2.0, share=0.03)
    gradient = Release("gradient", "the weighted gradient", sensitivity=1.0)
    hessian = Release("hessian", "the weighted Hessian", sensitivity=1.0, share=0.25)
    spread = Release(
        "spread", "the residuals' spread", sensitivity=math.hypot(*SPREAD_UNITS), share=0.06
    )
    share = 0.03 if site_baselines else 0.1
    pooled = Release("pooled", "one baseline for all sites", sensitivity=2**0.5, share=share)
    baseline = Release(
        "baseline",
        "the site's own baseline and means, which stay with it",
        sensitivity=2**0.5,
        share=0.17,
        local=True,
    )
    fields = [
        Field("parameters", "the coefficients, as the fit holds them", (size,), "float64"),
        Field("levels", "one baseline for all sites", (levels,), "float64"),
        Field("centres", "the terms' means about that baseline", (levels, size), "float64"),
        Field("whitening", "a matrix that decorrelates the terms", (size, size), "float64"),
        Field("limits", "how much one row may weigh", (5,), "float64", low=1e-50, high=1e50),
        Field("dispersion", "the residuals' variance", (), "float64", low=1e-100, high=1e100),
    ]
    newton = noisy_step(
        "newton",
        "the gradient and the Hessian of the log-likelihood, the residuals' spread, and the "
        "residuals under one baseline for all sites",
        (gradient, (size,)),
        (hessian, (size, size)),
        (spread, (5,)),
        (pooled, (levels, 1 + levels + size)),
        fields=fields,
    )
    return [
        noisy_step(
            "cohort",
            "counts of rows that are used, left out and out of range, their outcomes and exposures",
            (cohort, (5 + len(own.columns),)),
            rounds=(1,),
        ),
        replace(newton, releases=[*newton.releases, *[baseline] * site_baselines]),
    ]


def description(terms: Terms) -> Iterator[str]:
    """Yield the sentences that every regression puts on the page that a site signs."""
    own, options = terms.formula, terms.options
    assert own is not None
    yield f"The model's terms are: {', '.join(own.names)}."
    if chosen := references(options, terms.data):
        listed = ", ".join(Factor(*each).name for each in chosen.items())
        yield f"The reference categories are: {listed}."
    if own.offset:
        yield f"{own.offset!r} is an offset."
    if own.exposure:
        yield f"The logarithm of {own.exposure!r} is an offset."
    if options.ridge:
        yield f"The coefficients have a ridge penalty of {options.ridge:g}."
    if options.errors == "robust":
        yield "The standard errors are robust."
    yield "A row that lacks the outcome, or any of the model's values, is left out."
    if DiagnosticPlan(terms).compared:
        yield (
            "Each site also fits the model to its own rows. Totals of those estimates test whether "
            "an effect differs between the sites, and a site's own estimates stay with it."
        )
    if not terms.private and (least := terms.privacy.min_cell) > 1:
        yield (
            f"Tests that show no count come first. The model is refused if a term, or an outcome "
            f"within a category, rests on fewer than {least} patients, if a term comes from only "
            f"one or two sites, or if there are fewer than {Screening(terms).enough.least:,} "
            "patients in all."
        )


def warnings(terms: Terms) -> Iterator[str]:
    """Yield what a regression reveals, for `plan`, `audit` and the report."""
    if terms.private:
        return
    if terms.privacy.min_cell == 1:
        yield (
            "privacy.min_cell is 1, so nothing is tested. The sums give the coordinator every "
            "value of the patients in a small category, and a site's own totals for a "
            "category that only that site has."
        )
    else:
        yield (
            "The coordinator learns the pooled cross-products of all terms and the outcome, and "
            "which groups of patients are too small. Two runs on nearly the same patients can be "
            "subtracted from one another. Only DP prevents that."
        )
