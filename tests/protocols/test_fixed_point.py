import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.protocols.errors import OutOfBoundsError
from secure_fed.protocols.fixed_point import (
    BLOCK,
    TAG_WORDS,
    Contribution,
    Layout,
    Segment,
    steps_per_site,
)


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


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("sites", [3, 7, 31, 151, 256])  # 7, 31 and 151 divide 2¹⁵ - 1
@pytest.mark.parametrize("bound", [1.0, -0.375, 3e4])
def test_sixteen_bits_at_the_bound_never_round_past_the_limit(dtype, sites, bound):
    layout = Layout([Segment("x", (2 * BLOCK,), abs(bound), bits=16)], sites)
    values = {"x": np.full(2 * BLOCK, bound, dtype)}
    integers = layout.integers(Contribution(layout, values, seed=sites).words())[:-TAG_WORDS]
    limit = (2**15 - 1) // sites
    assert limit - 1 <= np.abs(integers).min() <= np.abs(integers).max() == limit


@pytest.mark.parametrize("steps", [0.001, 0.3, -0.5, -77.9])
def test_sixteen_bit_rounding_has_no_bias_at_any_place(steps):
    layout = Layout([Segment("x", (64,), 8191, bits=16)], 4)
    values = {"x": np.full(64, steps, np.float32)}
    drawn = np.array([Contribution(layout, values, seed=n).as_summed("x") for n in range(1000)])
    assert set(drawn.flat) == {np.floor(steps), np.ceil(steps)}
    deviation = np.sqrt(steps % 1 * (1 - steps % 1) / 1000)
    assert abs(drawn.mean() - steps) < deviation
    assert np.abs(drawn.mean(0) - steps).max() < 7 * deviation


SIZES = st.sampled_from([0, 1, 7, BLOCK + 1, 2 * BLOCK - 1, 2 * BLOCK, 4 * BLOCK + 3])


@given(st.lists(st.tuples(SIZES, st.sampled_from([16, 32])), min_size=1, max_size=4))
def test_segments_of_both_widths_share_a_vector(kinds):
    rng = np.random.default_rng(0)
    segments = [Segment(f"s{n}", (size,), 10.0**n, bits) for n, (size, bits) in enumerate(kinds)]
    values = {s.name: rng.uniform(-s.bound, s.bound, s.shape) for s in segments}
    layout = Layout(segments, 5)
    contribution = Contribution(layout, values)
    words = contribution.words()
    assert 0 <= words[:-TAG_WORDS].nbytes - sum(s.size * s.bits // 8 for s in segments) < 16
    np.testing.assert_array_equal(layout.words(layout.integers(words)), words)
    layout.add(words, contribution.words())
    for segment, twice in zip(segments, layout.decode(words).values(), strict=True):
        step = 5.01 * segment.bound / 2 ** (segment.bits - 1)
        np.testing.assert_allclose(twice / 2, values[segment.name], rtol=0, atol=step)
        np.testing.assert_array_equal(twice / 2, contribution.as_summed(segment.name))


@given(st.sampled_from([16, 32]), st.integers(-(2**53), 2**53), st.integers(0, 40))
def test_a_modular_segment_is_reduced_exactly_and_never_clamped(bits, whole, shift):
    layout = Layout([Segment("x", (1,), steps_per_site(3, bits), bits, modular=True)], 3)
    words = Contribution(layout, {"x": np.array([float(whole << shift)])}, seed=0).words()
    assert (int(layout.integers(words)[0]) - (whole << shift)) % 2**bits == 0


def test_a_modular_total_is_right_though_each_site_wraps():
    layout = Layout([Segment("x", (1,), 1.0, modular=True)], 3)
    words = [Contribution(layout, {"x": np.array([x])}).words() for x in (1e3, -400.25, -599.0)]
    np.testing.assert_allclose(layout.decode(sum(words))["x"], 0.75, atol=1e-8)
    with pytest.raises(OutOfBoundsError, match="NaN"):
        Contribution(layout, {"x": np.array([np.inf])})


@pytest.mark.parametrize("sites", [3, 7, 256])
@pytest.mark.parametrize(("bound", "resolution"), [(1.0, 2**-7), (1.0, 0.3), (50.0, 0.1)])
def test_a_total_at_a_resolution_is_the_same_however_it_is_split(sites, bound, resolution):
    layout = Layout([Segment("x", (1,), bound, resolution=resolution)], sites)

    def total(*values):
        words = np.zeros(layout.size, np.uint32)
        for value in values:
            layout.add(words, Contribution(layout, {"x": np.array([value])}).words())
        return words

    splits = [(3, 0, 0), (1, 1, 1), (0.9, 2.2, -0.4), (3, -1.3, 1.1)]
    assert len({total(*resolution * np.array(split)).tobytes() for split in splits}) == 1
    for sign in (1, -1):
        most = layout.decode(total(*[sign * bound] * sites))["x"]
        assert most == pytest.approx(sign * sites * resolution * round(bound / resolution))


def test_the_dither_is_fresh_for_each_contribution_and_each_value():
    layout = Layout([Segment("x", (6 * BLOCK,), 8191, bits=16)], 4)
    one, other = (Contribution(layout, {"x": np.full(6 * BLOCK, 0.5)}) for _ in range(2))
    blocks = [*one.as_summed("x").reshape(3, -1), *other.as_summed("x").reshape(3, -1)]
    assert np.abs(np.corrcoef(blocks) - np.eye(6)).max() < 0.02
