"""Honest runs of the public client and server."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_fed.aggregation import ProtocolError, SigningKey, SumFailedError, Weighted
from tests.aggregation.parties import Run


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(("threshold", "trips"), [(4, [3, 1, 1]), (3, [6, 3, 3])])
def test_later_sums_take_one_round_trip_or_three(threshold, trips, saved, tmp_path):
    run = Run(threshold=threshold, folder=tmp_path if saved else None)
    for expected in trips:
        result = run.sum()
        assert (run.trips, result.clients, result.weight) == (expected, tuple("abcd"), 4)
        assert run.is_exact(result)


@settings(max_examples=15)
@given(st.lists(st.dictionaries(st.sampled_from("abcde"), st.integers(1, 5)), max_size=5))
def test_any_dropouts_give_the_survivors_sum_or_none(dropouts):
    run = Run("abcde", 3)
    for leaves in [{}, *dropouts, {}]:
        try:
            result = run.sum(leaves)
        except SumFailedError as failure:
            assert len(leaves) > 2 < len(failure.dropouts)  # noqa: PT017
        else:
            assert run.is_exact(result)
            assert set(result.clients) >= set("abcde") - set(leaves)


def test_a_sum_takes_five_trips_to_rejoin_after_a_failure_or_after_a_gap():
    run = Run("abcde", 3)
    run.sum()
    assert (run.sum({"e": 1}).clients, run.trips) == (tuple("abcd"), 3)
    assert (run.sum(absent="e").clients, run.trips) == (tuple("abcd"), 3)
    assert (run.sum().clients, run.trips) == (tuple("abcde"), 5)
    with pytest.raises(SumFailedError, match="a: silent"):
        run.sum(dict.fromkeys("abc", 3))
    assert (run.sum().clients, run.trips) == (tuple("abcde"), 5)
    run.number += 1
    assert run.is_exact(run.sum())
    assert run.trips == 5


def test_at_a_threshold_of_n_a_lost_state_costs_one_sum_or_fresh_keys():
    run = Run(threshold=4)
    run.sum()
    run.clients["b"] = run.client("b")
    sum_, requests = run.until_upload()
    with pytest.raises(ProtocolError, match="missing-secret"):
        run.respond("b", requests["b"])
    with pytest.raises(SumFailedError, match="b: silent"):
        run.finish(sum_, {"b": 1}, requests)
    with pytest.raises(SumFailedError):
        sum_.result()
    assert run.is_exact(run.sum())
    run.clients["b"] = run.client("b")
    assert run.is_exact(run.sum(fresh_keys=True))


@pytest.mark.parametrize("bits", [16, 32])
def test_the_weighted_mean_of_named_arrays_with_large_weights(bits):
    run, rng = Run("abcdefghij", 10), np.random.default_rng(0)
    rows = {name: 60_000 - 7 * number for number, name in enumerate(run.names)}
    arrays = {
        name: {"w": rng.uniform(-1, 1, (3, 7)).astype(np.float32), "count": np.int64(900)}
        for name in run.names
    }
    run.values = {name: Weighted(arrays[name], rows[name]) for name in run.names}
    bounds, widths = {"w": 1, "count": 1000}, {"w": bits, "count": 32}
    result = run.sum(like=arrays["a"], bound=bounds, bits=widths, max_weight=60_000)
    assert result.weight == sum(rows.values())
    mean = sum(rows[name] * arrays[name]["w"].astype(float) for name in rows) / result.weight
    np.testing.assert_allclose(result.mean["w"], mean, rtol=0, atol=10.1 / 2 ** (bits - 1))
    assert (result.mean["count"].shape, round(float(result.mean["count"]), 4)) == ((), 900)


def test_a_function_is_called_once_with_the_broadcast_and_uploads_are_two_bytes_a_value():
    run, calls, like = Run(threshold=3), [], np.zeros(50_000)
    run.values = dict.fromkeys(run.names, lambda call: calls.append(call) or like)
    sum_, requests = run.until_upload(like=like, bits=16, broadcast=b"model")
    assert not calls
    upload = run.respond("a", requests["a"])
    assert len(upload) < 2.05 * len(like)
    assert np.frombuffer(upload, np.int16, len(like)).std() > 18_000
    assert not run.finish(sum_, {"a": 1}, requests).total.any()
    assert [(call.number, call.broadcast) for call in calls] == [(1, b"model")] * 4


def test_a_key_is_saved_for_its_owner_alone(tmp_path):
    key, path = SigningKey.generate(), tmp_path / "key.pem"
    key.save(path)
    assert (SigningKey.load(path).public, path.stat().st_mode & 0o77) == (key.public, 0)


def test_the_example_runs_with_no_torch_and_no_grpc():
    example = Path(__file__).parents[2] / "examples" / "aggregation.py"
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", example], capture_output=True, text=True, check=True
    )
    assert ran.stdout.splitlines()[-1] == "sum 3: 6000 rows, mean 0.425000, round trips 1"
    imported = {line.split("|")[-1].strip().split(".")[0] for line in ran.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "grpc", "tenseal", "pydantic"}
    assert len(example.read_text().splitlines()) < 50
