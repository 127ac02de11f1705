"""What a server could learn of one client. Each attempt has a control, in which it succeeds."""

from contextlib import suppress

import numpy as np
import pytest

from secure_fed.aggregation import (
    AggregationError,
    BoundError,
    ProtocolError,
    RefusalLimitError,
    SumFailedError,
    Weighted,
    upload,
)
from secure_fed.protocols.fixed_point import steps_per_site
from tests.aggregation.parties import LIKE, Run

UNLIMITED = {"max_terms": 100, "max_refusals": 100}
WEIGHTS = {"a": 311, "b": 742, "c": 95, "d": 508}


def answers(run, **terms):
    """Whether client b uploads. No sum opens."""
    _, requests = run.until_upload(**terms)
    with suppress(AggregationError):
        return bool(run.respond("b", requests["b"]))
    return False


def bisect(is_enough):
    """The ten answers of a search for the least number that is enough, and that number."""
    low, high, seen = 0, 1024, []
    while high - low > 1:
        middle = (low + high) // 2
        seen.append(is_enough(middle))
        low, high = (low, middle) if seen[-1] else (middle, high)
    return tuple(seen), high


SEARCHES = {
    "max_weight": (lambda secret: Weighted(LIKE, secret), lambda guess: {"max_weight": guess}),
    "bound": (lambda secret: LIKE + secret, lambda guess: {"bound": guess}),
}


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("search", SEARCHES)
def test_a_server_cannot_search_for_a_value_by_changing_the_terms(search, saved, tmp_path):
    values, terms = SEARCHES[search]

    def attempt(secret, **limits):
        run = Run("abc", folder=tmp_path if saved else None, **limits)
        run.values["b"] = values(secret)
        return bisect(lambda guess: answers(run, **terms(guess)))

    assert attempt(742, **UNLIMITED)[1] == 742
    assert attempt(742) == attempt(513) == attempt(1000)


@pytest.mark.parametrize("threshold", [4, 3])
@pytest.mark.parametrize(
    "change",
    [
        {"like": {"v": LIKE}},
        {"like": {"w": LIKE, "v": LIKE}},
        {"like": {"w": np.zeros(6)}},
        {"like": LIKE},
        {"bound": 2},
        {"bits": 16},
        {"max_weight": 5},
    ],
)
def test_changed_terms_are_refused_before_the_values_are_made(threshold, change):
    run, calls = Run(threshold=threshold), []
    run.values = dict.fromkeys(run.names, lambda call: calls.append(call) or {"w": LIKE})
    run.sum(like={"w": LIKE})
    _, requests = run.until_upload(**{"like": {"w": LIKE}} | change)
    for _ in range(5):
        with pytest.raises(ProtocolError, match="changed the sum's names"):
            run.respond("b", requests["b"])
    assert len(calls) == 4
    assert run.sum(like={"w": LIKE}).clients == tuple("abcd")


def test_a_client_may_allow_several_kinds_of_sum_and_their_arrays_may_come_in_any_order():
    run = Run(max_terms=2)
    run.values = dict.fromkeys(run.names, lambda call: dict.fromkeys(call.shapes, LIKE))
    for names in ("vw", "m", "wv", "m"):
        assert run.sum(like=dict.fromkeys(names, LIKE)).total.keys() == set(names)
    assert not answers(run, like={"x": LIKE})


def steered(secret):
    """A value that is within the bound exactly if the broadcast is at least `secret`."""
    return lambda call: LIKE + 1 + (secret - int(call.broadcast)) / 1024


def search_by_broadcast(secret, **options):
    run = Run("abc", **options)
    run.values["b"] = steered(secret)
    return bisect(lambda guess: answers(run, broadcast=b"%d" % guess))


def test_a_search_through_the_broadcast_ends_at_the_third_refusal_even_across_restarts(tmp_path):
    assert search_by_broadcast(742, **UNLIMITED)[1] == 742
    seen, _ = search_by_broadcast(742, folder=tmp_path)
    assert seen == (False, True, *[False] * 8)
    assert search_by_broadcast(705) == search_by_broadcast(742) == search_by_broadcast(768)


def test_a_client_that_clips_always_answers():
    assert search_by_broadcast(742, clip=True)[0] == (True,) * 10


def test_any_failure_to_upload_counts_and_a_higher_limit_lets_the_client_go_on(tmp_path):
    run = Run(folder=tmp_path)
    for _ in range(4):
        run.sum()
    good = run.values["b"]
    _, requests = run.until_upload()

    def crash(call):
        assert '"refusals": 3' in next((tmp_path / "b").glob("*.json")).read_text()
        raise SystemExit

    for values, kind in (
        (LIKE + 2, BoundError),
        (lambda call: 1 / 0, ZeroDivisionError),
        (crash, SystemExit),
        (good, RefusalLimitError),
    ):
        run.values["b"] = values
        with pytest.raises(kind):
            run.respond("b", requests["b"])
    run.options = {"max_refusals": 4}
    assert run.is_exact(run.sum())


def weighted(names="abcd", threshold=None, values=None, **options):
    run = Run(names, threshold, **options)
    run.values = {
        n: Weighted(run.values[n] if values is None else values, WEIGHTS[n]) for n in names
    }
    return run


def test_by_default_a_dropout_opens_no_sum_to_subtract():
    def difference(run):
        whole, rest = run.sum(max_weight=1000), run.sum({"d": 1}, max_weight=1000)
        return whole.weight - rest.weight, (whole.total - rest.total) / WEIGHTS["d"]

    weight, values = difference(weighted(threshold=3))
    assert (weight, values) == (WEIGHTS["d"], pytest.approx(LIKE + 0.25))
    with pytest.raises(SumFailedError):
        difference(weighted())


@pytest.mark.parametrize("bits", [16, 32])
def test_clipping_scales_an_array_down_and_is_counted(bits, caplog):
    run, ramp = Run(clip=True), np.linspace(-1, 0.5, 5)
    run.values = dict.fromkeys("ab", Weighted({"w": ramp, "v": 0.5}, 2))
    run.values |= {"c": Weighted({"w": 7 * ramp, "v": 0.5}, 2)}
    run.values |= {"d": Weighted({"w": ramp, "v": -3}, 500)}
    result = run.sum(like={"w": LIKE, "v": 0}, max_weight=4, bits=bits)
    assert (result.clipped, result.weight, result.withheld) == (2, 10, {})
    np.testing.assert_allclose(result.mean["w"], ramp, atol=50 / 2**bits)
    np.testing.assert_allclose(result.total["v"], 3 - 4, atol=500 / 2**bits)
    assert "2 of 4 clients clipped" in caplog.text
    assert "d clips what is past its bound: its weight, v" in caplog.text


def test_a_tight_bound_does_not_leave_only_signs_and_weights():
    values = dict(zip("abc", np.random.default_rng(0).normal(size=(3, 200)), strict=True))

    def distinct_totals(prepare):
        run = Run("abc", clip=True)
        run.values = {n: Weighted(prepare(values[n]), WEIGHTS[n]) for n in run.names}
        total = run.sum(like=values["a"], bound=1e-6, max_weight=1000).total
        return len(set(np.round(total / 1e-6, 2)))

    assert distinct_totals(lambda array: array.clip(-1e-6, 1e-6)) == 2**3
    assert distinct_totals(lambda array: array) > 190


@pytest.mark.parametrize("bits", [16, 32])
def test_an_array_that_is_withheld_does_not_open_the_others_sum(bits, monkeypatch):
    own, like = np.linspace(-1, 1, 4000), {"w": np.zeros(4000), "v": 0}

    def correlation():
        run = Run("abc", clip=True)
        run.values = {name: {"w": own * np.nan, "v": 0.25} for name in "ab"}
        run.values["c"] = {"w": own, "v": 0}
        sum_ = run.start(like=like, bits=bits)
        result = run.finish(sum_)
        assert (result.withheld, np.isnan(result.total["w"]).all()) == ({"w": 2}, True)
        assert result.total["v"] == pytest.approx(0.5, abs=1e-3)
        return np.corrcoef(sum_._machine.open().values["0"], own)[0, 1]

    assert abs(correlation()) < 0.1
    monkeypatch.setattr(upload, "_random_steps", np.zeros)
    assert correlation() > 0.99


@pytest.mark.parametrize("bits", [16, 32])
def test_rounding_errors_do_not_spell_out_the_weights(bits, monkeypatch):
    """Every client sends values that the server knows, as it does those of a weight decay."""
    known, steps = np.random.default_rng(0).uniform(-1, 1, 30_000), steps_per_site(3, bits)

    def suspects():
        result = weighted("abc", values=known).sum(like=known, max_weight=1000, bits=bits)
        errors = (result.total - result.weight * known) * steps / 1000
        signal = errors if bits == 32 else errors**2 - np.mean(errors**2)
        candidates = np.array([*range(90, 100), *range(305, 315), *range(735, 745)])
        phases = 2 * np.pi * (np.outer(candidates / 1000 * steps, known) % 1)
        scores = np.abs(np.exp(1j * phases) @ signal) / np.linalg.norm(signal)
        return set(candidates[scores > 5])

    assert not suspects()
    monkeypatch.setattr(upload, "ROUNDING_NOISE", 0)
    assert suspects() == {WEIGHTS[name] for name in "abc"}


@pytest.mark.parametrize("max_weight", [None, 1000])
def test_rounding_does_not_follow_from_anything_public(max_weight):
    """The roster, the keys, the sum's number and the values are the same both times."""
    values = np.random.default_rng(0).uniform(-1, 1, 1000)
    run = Run()
    run.values = dict.fromkeys(run.names, Weighted(values, 700) if max_weight else values)
    totals = []
    for _ in range(2):
        run.server = type(run.server)(run.roster, run.keys["server"])
        run.number, run.clients = 0, {name: run.client(name) for name in run.names}
        totals.append(run.sum(like=values, bits=16, max_weight=max_weight).total)
    assert np.mean(totals[0] != totals[1]) > 0.3
