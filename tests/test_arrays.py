"""What is written once for NumPy and for torch gives the same in both."""

import numpy as np
import pytest
import torch
from scipy import stats

from secure_fed.learning.tensor_files import pack, unpack
from secure_fed.privacy.bounding import Products, Values, bounded_total
from secure_fed.privacy.randomness import SecureRandom
from secure_fed.scores.derivatives import Smooth, stack


def test_noise_is_the_same_gaussian_with_its_low_bits_hidden(repeat_noise):
    count = 2**16 + 1001  # more than is drawn at a time
    array = SecureRandom().add_noise(np.full(count, 5.0), 3.0)
    repeat_noise()
    tensor = SecureRandom().add_noise(torch.full((count,), 5.0, dtype=torch.float64), 3.0)
    assert stats.kstest(array, "norm", (5, 3)).pvalue > 1e-6
    assert np.array_equal(array, array.astype(np.float32))
    assert array == pytest.approx(tensor.numpy(), abs=1e-5)


def test_noise_is_never_added_to_a_copy():
    with pytest.raises(RuntimeError, match="contiguous"):
        SecureRandom().add_noise(np.zeros((3, 4)).T, 1.0)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_each_row_is_clipped_and_weighted_or_left_out(kind):
    rng = np.random.default_rng(0)
    left, right, weights = rng.normal(size=(9, 2, 3)), rng.normal(size=(9, 2, 4)), rng.random(9)
    left[0], left[1], left[2, 0, 0], left[3] = 0, 1e-3 * left[1], np.nan, 1e200
    rows = left.mT @ right
    kept = [1, *range(4, 9)]
    factors = weights[kept] * np.minimum(1, 2 / np.linalg.norm(rows[kept], axis=(1, 2)))
    for part in (Values(kind(rows)), Products(kind(left), kind(right))):
        found = bounded_total([(part, kind(weights))], 2.0)
        assert np.asarray(found) == pytest.approx(np.tensordot(factors, rows[kept], 1), abs=1e-5)


def test_a_file_has_the_same_bytes():
    arrays = {"b": np.arange(6.0).reshape(2, 3).T, "a": np.array(3), "c": np.array([True, False])}
    file = pack(arrays, {"format": 1})
    assert file == pack({k: torch.from_numpy(v) for k, v in arrays.items()}, {"format": 1})
    np.testing.assert_equal(unpack(file, tensors=False), arrays)


def test_a_scores_gradient_is_that_of_autograd():
    values, matrix = np.linspace(0.2, 1.7, 6), np.arange(6.0).reshape(3, 2)

    def score(x, joined, cumulative, matrix):
        table = joined([x[:3], cumulative(x)[3:]]) @ matrix
        shares = (table.diagonal() / table.sum(1)).clip(0, 0.55)
        return (shares.mean() + (1 - x) @ x**0.5 / x.sum()) * (x.reshape(2, 3) - x[0]).sum(0)[1]

    tensor, smooth = torch.tensor(values, requires_grad=True), Smooth(values)
    score(tensor, torch.stack, lambda x: x.cumsum(0), torch.tensor(matrix)).backward()
    found = score(smooth, stack, Smooth.cumsum, matrix).gradient(smooth)
    assert found == pytest.approx(tensor.grad.numpy())
