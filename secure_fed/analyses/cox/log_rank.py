"""The log-rank test, stratified by site. Patients are compared only within a site, so it needs
no bins: each site sends its observed less expected events, and their covariance.
"""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from secure_fed.analyses.cox.comparisons import Comparison, comparisons
from secure_fed.analyses.cox.counts import entries_of
from secure_fed.analyses.inference import blur
from secure_fed.analyses.inference.elimination import inverse_of
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.hypotheses import Finding, Hypothesis, table_of
from secure_fed.analyses.inference.limbs import Floats, join, split
from secure_fed.data.rows import ArrayRows
from secure_fed.methods import Section, Terms
from secure_fed.study.keys.spelling import listing


def _life_table(terms: Terms, patients: ArrayRows, of: Comparison) -> tuple[Floats, Floats]:
    """Return the events and the patients at risk, by time of an event and by group."""
    (times, ways), entries = patients.y.T, entries_of(terms, patients)
    groups = patients.x[:, sorted(terms.data.columns).index(of.column)]
    moments = np.unique(times[ways == 1])

    def before(values: Floats) -> Floats:
        return np.sort(values).searchsorted(moments).astype(np.float64)

    members = [groups == place for place in range(len(of.levels))]
    places = (moments.searchsorted(times[own & (ways == 1)]) for own in members)
    events = [np.bincount(own, minlength=len(moments)) for own in places]
    at_risk = [before(entries[own]) - before(times[own]) for own in members]
    return np.array(events, np.float64).T, np.array(at_risk).T


def guards(terms: Terms, patients: ArrayRows) -> Arrays:
    """Return a site's answers to the tests that decide which groups are compared."""
    answers: Arrays = {}
    for each in comparisons(terms):
        events, at_risk = _life_table(terms, patients, each)
        together = []
        for pair in np.transpose(np.triu_indices(len(each.levels), 1)):
            ended, followed = events[:, pair].sum(1), at_risk[:, pair]
            tells = (ended > 0) & (followed.sum(1) > ended) & followed.all(1)
            together.append(followed[tells].max(0, initial=0).min())
        answers |= each.events.answer(events.sum(0)) | each.pairs.answer(together)
    return answers


def groups_to_compare(terms: Terms, tested: Arrays) -> Arrays:
    """Return the fields that say which groups have enough events, and another to compare with."""
    fields: Arrays = {}
    for each in comparisons(terms):
        passes, meets = ~each.events.verdicts(tested).failed, np.zeros((len(each.levels),) * 2)
        meets[np.triu_indices(len(meets), 1)] = ~each.pairs.verdicts(tested).failed
        fields[each.field.name] = (passes & (meets + meets.T)[:, passes].any(1)).astype(np.float64)
    return fields


def sums(terms: Terms, patients: ArrayRows, given: Arrays) -> Arrays:
    """Return a site's summands. The patients of a group that failed are left out altogether."""
    found = {}
    for each in comparisons(terms):
        events, at_risk = (t * given[each.field.name] for t in _life_table(terms, patients, each))
        ended, size = events.sum(1), at_risk.sum(1)
        shares = at_risk / size.clip(min=1)[:, None]
        crossed = shares.T * (ended * (size - ended) / (size - 1).clip(min=1)) @ shares
        np.fill_diagonal(crossed, 0)
        covariance, excess = np.diag(crossed.sum(1)) - crossed, events.sum(0) - ended @ shares
        excess += blur.FINE.gradient * blur.square_root(covariance) @ blur.normal(len(excess))
        noised = np.vstack([excess, blur.blurred(covariance, blur.FINE.matrix)])
        found[each.name] = split(noised, len(terms.sites))
    return found


def findings(terms: Terms, total: Arrays) -> Iterator[Finding]:
    """Yield the report's section and its tests, from the sum `curves` if that has opened."""
    tests, paragraphs = list[Hypothesis](), list(_omission(terms))
    for number, each in enumerate(comparisons(terms)):
        name, found = f"log-rank: {each.column}" if number else "log-rank", []
        if total:
            summed = join(total[each.name], len(terms.sites)).astype(np.float64)
            inverse = inverse_of(summed[1:])
            found = Hypothesis.of(name, each.column, inverse.length(summed[0]), inverse.rank)
        too_few = "too few patients, events or sites"
        if not found:
            paragraphs.append(f"There is no test of {each.column!r}, whose groups have {too_few}.")
        elif left := list(compress(each.levels, total[each.field.name] == 0)):
            paragraphs.append(f"The test of {each.column!r} leaves out {listing(left)}: {too_few}.")
        tests += found
    hazard = "cause-specific hazard" if terms.data.competing else "hazard"
    caption = (
        f"Each tests that the column's groups have the same {hazard}. "
        "It is stratified by site, uses the exact times, and is not adjusted."
    )
    if tests or paragraphs:
        yield Section("Log-rank test", paragraphs)
    yield from table_of(tests, "Groups", caption)
    yield from tests


def _omission(terms: Terms) -> Iterator[str]:
    assert terms.formula is not None
    if terms.options.curves and terms.private:
        yield "The log-rank test ties each row to the others, so it is not given under DP."
    elif terms.options.curves and terms.formula.weights:
        yield "With weights there is no log-rank test. The robust Wald test takes its place."
