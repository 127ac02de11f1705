from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.methods.inference.limbs import exact_summand, join, split
from secure_fed.protocols.fixed_point import steps_per_site


@given(st.lists(st.floats(-4e34, 4e34), min_size=3, max_size=9))
def test_a_sum_of_limbs_is_the_exact_sum(values):
    sites = len(values)
    (total,) = join(sum(split([value], sites) for value in values), sites)
    assert abs(total - sum(map(Fraction, values))) <= Fraction(sites, 2**113)


@pytest.mark.parametrize("sites", [3, 4, 5, 17, 256, 1024])
def test_limbs_fit_their_summand_and_nothing_wraps(sites):
    values = [4e34, -4e34, 1 / 3, np.nan, -np.inf, 1e300]
    limbs = split(values, sites)
    assert limbs.shape == exact_summand("", (6,), sites).shape
    assert np.abs(limbs).max() <= steps_per_site(sites)
    expected = [4e34 * sites, -4e34 * sites, sites / 3, np.nan, np.nan, np.nan]
    assert join(limbs * sites, sites).astype(float) == pytest.approx(expected, nan_ok=True)
    others = split([-4e34] * 6, sites) * (sites - 1)
    assert np.isnan(join(limbs + others, sites).astype(float)[3:]).all()


def test_the_high_limbs_do_not_tell_a_sites_sign():
    assert not split([-3.5, 3.5], 4)[5:].any()
