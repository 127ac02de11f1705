import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.protocols.masked import shamir


@given(st.binary(min_size=32, max_size=32), st.integers(3, 64), st.randoms())
def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret, sites, random):
    threshold = random.randint(3, sites)
    shares = shamir.split(secret, threshold, sites)
    holders = random.sample(range(sites), threshold)
    assert shamir.combine(holders, shares[holders]) == secret
    assert shamir.combine(holders[1:], shares[holders[1:]]) != secret


def test_one_share_is_uniform_whatever_the_secret():
    share = shamir.split(bytes(200_000), 3, 3)[0]
    counts, _ = np.histogram(share, bins=10, range=(0, shamir.PRIME))
    np.testing.assert_allclose(counts, 10_000, rtol=0.07)
