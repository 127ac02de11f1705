"""Whole sums, through the real messages."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.protocols.backend import least_threshold
from secure_fed.protocols.errors import AttemptFailedError
from secure_fed.protocols.fixed_point import BITS, BLOCK, Contribution, Layout, Segment
from secure_fed.protocols.messages import Phase
from secure_fed.transport.local import LocalSum

BEFORE_FOLDING = (Phase.ADVERTISE_KEYS, Phase.SHARE_KEYS, Phase.MASKED_INPUT)


@st.composite
def sums(draw, *, enough):
    sites = draw(st.integers(3, 9))
    threshold = draw(st.integers(least_threshold(sites), sites))
    sizes = st.integers(1, 40) | st.sampled_from([BLOCK - 1, BLOCK, 2 * BLOCK + 3])
    shapes = draw(
        st.lists(
            st.tuples(sizes, st.floats(1e-3, 1e6), st.sampled_from(BITS)), min_size=1, max_size=3
        )
    )
    layout = Layout(
        [Segment(f"s{n}", (size,), *more) for n, (size, *more) in enumerate(shapes)], sites
    )
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    values = {  # a third of them lie exactly on a bound
        f"site{n}": {
            s.name: rng.uniform(-1.5, 1.5, s.shape).clip(-1, 1) * s.bound for s in layout.segments
        }
        for n in range(sites)
    }
    spare = sites - threshold
    count = draw(st.integers(0, spare) if enough else st.integers(spare + 1, sites))
    leaving = draw(st.permutations(sorted(values)))[:count]
    return layout, values, threshold, {site: draw(st.sampled_from(Phase)) for site in leaving}


def total(backend, layout, values, threshold, leaves):
    contributions = {
        site: Contribution(layout, own, seed=int(site[4:])) for site, own in values.items()
    }
    return LocalSum(contributions, backend, threshold, leaves).run()


@pytest.mark.parametrize("backend", ["masked", pytest.param("ckks", marks=pytest.mark.slow)])
@given(case=sums(enough=True))
def test_each_back_end_equals_plain_and_is_the_survivors_sum(backend, case):
    layout, values, _, leaves = case
    masked, plain = total(backend, *case), total("plain", *case)
    survivors = tuple(site for site in values if leaves.get(site) not in BEFORE_FOLDING)
    assert masked.survivors == plain.survivors == survivors
    for segment in layout.segments:
        np.testing.assert_array_equal(masked.values[segment.name], plain.values[segment.name])
        true = sum(values[site][segment.name] for site in survivors)
        error = 1.01 * len(values) ** 2 * segment.bound / {16: 2**15, 32: 2**32}[segment.bits]
        np.testing.assert_allclose(masked.values[segment.name], true, rtol=0, atol=error)


@given(sums(enough=False), st.sampled_from(["masked", "plain"]))
def test_a_sum_stays_closed_below_the_threshold(case, backend):
    with pytest.raises(AttemptFailedError, match="below the threshold"):
        total(backend, *case)
