import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.protocols.errors import OutOfBoundsError
from secure_fed.protocols.fixed_point import BLOCK, Contribution, Layout, Segment


@given(st.integers(3, 256), st.floats(1e-6, 1e9), st.sampled_from([1, -1]))
def test_every_site_at_its_bound_does_not_wrap(sites, bound, sign):
    layout = Layout([Segment("x", (2,), bound)], sites)
    words = Contribution(layout, {"x": np.full(2, sign * bound)}).words()
    total = layout.decode(words * np.uint32(sites))["x"]
    np.testing.assert_allclose(total, sign * sites * bound, rtol=1e-12)


@pytest.mark.parametrize("sites", [3, 4, 5, 256])
def test_float32_at_the_bound_does_not_round_past_the_limit(sites):
    layout = Layout([Segment("x", (1,), 1.0)], sites)
    words = Contribution(layout, {"x": np.ones(1, np.float32)}).words()
    assert words[0] == (2**31 - 1) // sites


@given(st.lists(st.sampled_from([0, 1, 7, BLOCK - 1, BLOCK, BLOCK + 1]), min_size=1, max_size=4))
def test_segments_keep_their_own_scale_across_block_edges(sizes):
    rng = np.random.default_rng(0)
    segments = [Segment(f"s{n}", (size,), 10.0**n) for n, size in enumerate(sizes)]
    values = {s.name: rng.uniform(-s.bound, s.bound, s.shape) for s in segments}
    layout = Layout(segments, 5)
    contribution = Contribution(layout, values)
    for segment, decoded in zip(
        segments, layout.decode(contribution.words()).values(), strict=True
    ):
        np.testing.assert_allclose(decoded, values[segment.name], atol=5.01 * segment.bound / 2**32)
        np.testing.assert_array_equal(decoded, contribution.as_summed(segment.name))


@pytest.mark.parametrize("bad", [1.0000001, -1.0000001, np.nan, np.inf, -np.inf])
def test_a_value_out_of_bounds_is_refused_by_name(bad):
    layout = Layout([Segment("fine", (2,), 1.0), Segment("conv.weight", (3,), 1.0)], 3)
    with pytest.raises(OutOfBoundsError, match=r"conv\.weight"):
        Contribution(layout, {"fine": np.zeros(2), "conv.weight": np.array([0, bad, 0])})


def test_tensors_that_the_sum_does_not_name_are_refused():
    with pytest.raises(ValueError, match="not those of this sum"):
        Contribution(Layout([Segment("x", (1,), 1.0)], 3), {"x": np.zeros(1), "rows": np.zeros(1)})
