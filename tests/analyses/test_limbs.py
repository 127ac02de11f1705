from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.analyses.inference import limbs
from secure_fed.analyses.inference.limbs import exact_summand, join, moments, split
from secure_fed.privacy.randomness import SecureRandom
from secure_fed.protocols.fixed_point import steps_per_site


@given(st.lists(st.floats(-4e34, 4e34), min_size=3, max_size=9))
def test_a_sum_of_limbs_is_the_exact_sum(values):
    sites = len(values)
    (total,) = join(sum(split([Fraction(value)], sites) for value in values), sites)
    assert abs(total - sum(map(Fraction, values))) <= Fraction(sites, 2**113)
    (total,) = join(sum(split([value], sites) for value in values), sites)
    assert abs(total - sum(map(Fraction, values))) <= 1e-13 * sum(map(abs, values)) + 1e-32


@pytest.mark.parametrize("sites", [3, 4, 5, 17, 256, 1024])
def test_limbs_fit_their_summand_and_nothing_wraps(sites):
    values = [4e34, -4e34, 1 / 3, np.nan, -np.inf, 1e300]
    parts = split(values, sites)
    assert parts.shape == exact_summand("", (6,), sites).shape
    assert np.abs(parts).max() <= steps_per_site(sites)
    expected = [4e34 * sites, -4e34 * sites, sites / 3, np.nan, np.nan, np.nan]
    assert join(parts * sites, sites).astype(float) == pytest.approx(expected, nan_ok=True)
    others = split([-4e34] * 6, sites) * (sites - 1)
    assert np.isnan(join(parts + others, sites).astype(float)[3:]).all()


def test_the_last_bits_of_a_total_do_not_give_the_smallest_sites_value(monkeypatch):
    """A float's bits end 53 places below its first, so the lowest ones were one site's alone."""
    values = [1234.5678, 987.654321, 0.3]

    def is_exposed():
        (total,) = join(sum(split([value], 3) for value in values), 3)
        return total % Fraction(1, 2**43) == Fraction(0.3) % Fraction(1, 2**43)

    assert not any(is_exposed() for _ in range(20))
    monkeypatch.setattr(limbs, "_FLOAT_BITS", 1000)
    assert is_exposed()


def test_the_carries_do_not_tell_how_a_total_is_divided(monkeypatch):
    """The same total is held by one site, or by three that are each under half of a limb's base."""

    def advantage():
        base = Fraction(2 ** (6 * limbs._layout(3)[0]), 2**112)
        ways = [3 * base / 4, Fraction(0), Fraction(0)], [base / 4] * 3
        upper = [sum(split([part] * 2000, 3) for part in parts)[5] for parts in ways]
        return (upper[1] > 0).mean() - (upper[0] > 0).mean()

    assert abs(advantage()) < 0.08
    monkeypatch.setattr(SecureRandom, "random_bytes", lambda self, count: bytes(count))
    assert advantage() == 1


def test_moments_are_the_same_however_the_rows_are_divided_among_sites():
    values = np.random.default_rng(0).normal(1e3, 7, 300).round(1)

    def total(*cuts):
        parts = (np.array(moments(part), object) for part in np.split(values, cuts))
        return join(sum(split(part, 3) for part in parts), 3).tolist()

    exact = [sum(Fraction(value) ** power for value in values) for power in range(3)]
    assert total(100, 200) == total(7, 31) == exact
