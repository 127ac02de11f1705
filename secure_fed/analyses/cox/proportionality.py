"""The test of proportional hazards: Grambsch and Therneau's score test, as in R's `cox.zph`.

It asks whether an effect changes in step with a *clock*, which is the share of all patients who
have had the event by then. That comes from the published curve, so it is the same at every site.
"""

from collections.abc import Iterator

import numpy as np

from secure_fed.analyses.cox.hazards import ProportionalHazards
from secure_fed.analyses.cox.times import curve_times
from secure_fed.analyses.inference import blur
from secure_fed.analyses.inference.cells import middle
from secure_fed.analyses.inference.census import Census
from secure_fed.analyses.inference.diagnostics import DiagnosticPlan
from secure_fed.analyses.inference.elimination import inverse_of
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.hypotheses import Finding, Hypothesis, table_of
from secure_fed.analyses.inference.limbs import Floats, join, join_matrix
from secure_fed.analyses.inference.pair_blur import PairBlur
from secure_fed.methods import Section, Terms

_TITLE = "Proportional hazards"


def guard(terms: Terms, census: Census) -> Arrays:
    """Return a site's answer to the test that enough events lie apart from the others in time."""
    test, (times, events) = DiagnosticPlan(terms).spread, census.sample.y.T[:2]
    times = times.clip(max=max(curve_times(terms)))  # the clock stops there
    apart = census.among((events == 1) & (times != middle(times[events == 1])))
    return test.answer(np.full(test.shape, apart))


def trend_sums(hazards: ProportionalHazards, census: Census, given: Arrays) -> Arrays:
    """Return a site's gradient and Hessians for the terms times the clock, with their noise.

    A clock that stays at 0 asks for nothing. Any other has a deviation of 1 over the events, so
    the noise is of the same size as in the fit's own sums.
    """
    sample = census.about(given["means"])
    clock = np.interp(sample.y[:, 0], [0, *sorted(curve_times(hazards.terms))], given["clock"])
    with np.errstate(all="ignore"):
        plain, trend, squared = (
            hazards.partial(sample, given["coefficients"], clock**power * given["clock"].any())
            for power in range(3)
        )
        root, small = blur.square_root(plain.hessian), given.get("small_pairs", np.zeros(0)) > 0
        hessians = []
        for found in (trend, squared):
            hessian = found.hessian + blur.blurred(plain.hessian, blur.FINE.matrix) - plain.hessian
            if small.any():
                pairs = PairBlur(census, hazards)
                hessian += pairs.noise("trend", sample.x, plain.weights, small, is_first=False)
            hessians.append(hessian[np.triu_indices(len(hessian))])
        gradient = trend.gradient + blur.FINE.gradient * root @ blur.normal(len(root))
    return {"trend_gradient": gradient, "trend_hessians": np.array(hessians)}


def findings(terms: Terms, total: Arrays, inverse_hessian: Floats) -> Iterator[Finding]:
    """Yield the report's section and its tests, from the opened sum `diagnostics`."""
    assert terms.formula is not None
    if not total["clock"].any():
        yield Section(_TITLE, ["There is no test, since too few events lie at different times."])
        return
    sites, groups = len(terms.sites), terms.formula.groups
    gradient = join(total["trend_gradient"], sites).astype(np.float64)
    crossed, own = (join_matrix(total["trend_hessians"][:, n], sites) for n in range(2))
    variance = own - crossed @ inverse_hessian @ crossed

    def test(name: str, title: str, places: list[int]) -> list[Hypothesis]:
        inverse = inverse_of(variance[np.ix_(places, places)])
        return Hypothesis.of(name, title, inverse.length(gradient[places]), inverse.rank)

    tests = test("proportional-hazards", "All terms", list(range(len(gradient))))
    for name, places in groups.items():
        tests += test(f"proportional-hazards: {name}", name, places)
    text = (
        "The model assumes that each hazard ratio stays the same over time. A small p says that it "
        "does not, and the ratio is then an average over the follow-up."
    )
    caption = "Score tests for a trend in each effect, on the Kaplan–Meier scale of time"
    shown = tests[: 1 if len(groups) == 1 else None]
    yield Section(_TITLE, [text])
    yield from table_of(shown, "Term", caption)
    yield from tests
