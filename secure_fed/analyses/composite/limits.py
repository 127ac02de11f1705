"""Test the patients whose weights from one fit two analyses limit differently.

The two analyses' weights are otherwise alike, so their sums would subtract to those patients'. The
test has to wait for the fit. It joins the first sum of the second wave, which holds only tests.
"""

import itertools
from collections.abc import Sequence

from secure_fed.analyses.inference.count_tests import CountTest
from secure_fed.plan.members import Member
from secure_fed.plan.view import Propensity


def weighting_of(member: Member) -> Propensity | None:
    """Return how an analysis's weights follow from an earlier fit, if they do."""
    return member.plan.view.propensity if member.plan.view else None


def limited_pairs(members: Sequence[Member]) -> list[tuple[int, int]]:
    """Return the places of each two analyses whose weights may differ in few patients."""

    def may_differ(one: Member, other: Member) -> bool:
        first, second = weighting_of(one), weighting_of(other)
        if not (first and second and one.source == other.source):
            return False
        keys = {(each.estimand, each.stabilised, each.limit) for each in (first, second)}
        return len(keys) > 1 and bool(first.limit or second.limit)

    pairs = itertools.combinations(range(len(members)), 2)
    return [(a, b) for a, b in pairs if may_differ(members[a], members[b])]


def limits_test(members: Sequence[Member]) -> CountTest:
    """Return the test of the patients who reach either limit, for each of the `limited_pairs`."""
    plan, shape = members[0].plan, (len(limited_pairs(members)),)
    return CountTest("limited", shape, plan.privacy.min_cell, len(plan.sites))
