import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest

from secure_fed import InputError, SecureFedError, secure_sum
from secure_fed.transport.local import LocalSum


def test_the_sum_leaves_out_dropped_sites_and_keeps_the_shape():
    vectors = np.random.default_rng(0).uniform(-1, 1, (5, 3, 4)).astype(np.float32)
    total = secure_sum(list(vectors), backend="masked", bound=1.0, drop=[2])
    np.testing.assert_allclose(total, vectors[[0, 1, 3, 4]].sum(0, np.float64), atol=1e-8)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("sites", [3, 4, 5, pytest.param(256, marks=pytest.mark.slow)])
def test_every_site_at_the_bound(sites, sign):
    total = secure_sum([np.full(3, sign * 2.5)] * sites, bound=2.5)
    np.testing.assert_allclose(total, sign * sites * 2.5, rtol=1e-12)


def test_sixteen_bits_keep_values_far_below_one_step_on_average():
    total = secure_sum([np.full(100_000, 1e-5)] * 4, drop=[1], bits=16)
    assert np.abs(total).max() <= 3 / 8191
    assert total.mean() == pytest.approx(3e-5, rel=0.05)


@pytest.mark.parametrize(("drop", "threshold"), [([], 7), ([2], 6), (np.array([0, 3, 6]), 4)])
def test_the_threshold_is_all_the_sites_that_are_not_dropped(drop, threshold):
    with patch("secure_fed.sums.LocalSum", wraps=LocalSum) as made:
        total = secure_sum([[0.125]] * 7, drop=drop)
    assert made.call_args.args[2] == threshold
    assert total == pytest.approx([threshold / 8])


def test_too_many_dropouts_keep_the_sum_closed():
    with pytest.raises(SecureFedError, match="below the threshold of 3"):
        secure_sum([[0.0]] * 4, drop=[0, 1])


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        ([[0.0]] * 2, {}, "give 3 to 256"),
        ([[0.0]] * 257, {}, "give 3 to 256"),
        ([[0.0], [1.5], [0.0]], {}, "site 1's vector holds a value outside"),
        ([[0.0], [0.0], [np.nan]], {}, "site 2's vector holds NaN"),
        ([[0.0], [0.0, 0.0], [0.0]], {}, "vector 1 has shape"),
        ([["a"]] * 3, {}, "real numbers"),
        ([[0.0]] * 3, {"bound": 0}, "positive"),
        ([[0.0]] * 3, {"backend": "rot13"}, "no back end"),
        ([[0.0]] * 3, {"bits": 8}, "give 16 or 32"),
        ([[0.0]] * 3, {"drop": [3]}, "from 0 to 2"),
        ([[0.0]] * 6, {"threshold": 3}, "give 4 to 6"),
        ([[0.0]] * 6, {"threshold": 4.5}, "give 4 to 6"),
        ([[0.0]] * 3, {"bound": "1"}, "positive"),
        ({0: [0.1], 1: [0.2], 2: [0.3]}, {"bound": 5}, "are a dict; give a list"),
        ({0.1, 0.2, 0.3}, {}, "are a set; give a list"),
        ([[0.0]] * 5, {"drop": [False, False, True, False, False]}, "drop holds False"),
        ([[0.0]] * 5, {"drop": np.arange(5) == 2}, "drop holds np.False_"),
        ([[0.0]] * 5, {"drop": [3.0]}, "drop holds 3.0"),
        ([[0.0]] * 5, {"drop": 3}, "give a list"),
        ([np.ma.array([0.1, 0.9], mask=[0, 1])] * 3, {}, "vector 0 has masked values"),
        ([[np.ma.array([0.1, 0.9], mask=[0, 1])]] * 3, {}, "vector 0 has masked values"),
        ([[[0.1], [0.1, 0.2]]] * 3, {}, "vector 0 is ragged"),
    ],
)
def test_bad_arguments_are_explained(vectors, options, message):
    with pytest.raises(InputError, match=message):
        secure_sum(vectors, **options)


def test_it_imports_no_torch():
    script = (
        "import sys, secure_fed; secure_fed.secure_sum([[0.]] * 3); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
