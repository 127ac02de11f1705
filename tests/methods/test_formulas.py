"""The learning code against the papers' formulas, written out again in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from secure_fed.learning import heads, losses, weights
from secure_fed.learning.hbin import HybridNorm
from secure_fed.learning.objective import Objective

T = torch.from_numpy


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def linear(features, head):
    return features @ head[:, :-1].T + head[:, -1]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_hbin(rng, training, layout):
    h = rng.normal(1, 2, (5, 3, 4, 6))
    norm = HybridNorm(3).double().train(training)
    state = {name: rng.uniform(0.5, 2, value.shape) for name, value in norm.state_dict().items()}
    norm.load_state_dict({name: T(value) for name, value in state.items()})
    gamma, beta, mu_bn, var_bn = (
        state[name][:, None, None] for name in ("weight", "bias", "running_mean", "running_var")
    )
    mu_in, var_in = h.mean((2, 3), keepdims=True), h.var((2, 3), keepdims=True)
    if training:
        mu_bn = mu_in.mean(0)
        var_bn = (var_in + mu_in**2).mean(0) - mu_bn**2
    w, v = softmax(state["mean_mix"]), softmax(state["var_mix"])
    spread = np.sqrt(v[0] * var_bn + v[1] * var_in + 1e-5)
    expected = gamma * (h - w[0] * mu_bn - w[1] * mu_in) / spread + beta
    np.testing.assert_allclose(norm(T(h).contiguous(memory_format=layout)).detach(), expected)
    moved = 0.9 * state["running_var"] + 0.1 * h.var((0, 2, 3))
    np.testing.assert_allclose(norm.running_var, moved if training else state["running_var"])


def test_the_ensemble_is_the_mean_of_every_heads_logits(rng):
    features, all_heads = rng.normal(size=(6, 4)), rng.normal(size=(5, 3, 5))
    *sites, target = all_heads
    model = {"head": T(np.mean(sites, 0))}
    for held, members in ((model, sites), (model | {"target_head": T(target)}, all_heads)):
        expected = np.mean([linear(features, head) for head in members], 0)
        np.testing.assert_allclose(
            heads.logits(T(features), heads.ensemble_head(held, 4)), expected
        )
    np.testing.assert_allclose(
        heads.peer_head(model["head"], T(sites[0]), 4), np.mean(sites[1:], 0)
    )


def test_pseudo_labels_need_more_than_the_confidence():
    p = torch.tensor([[0.96, 0.04], [0.5, 0.5], [0.03, 0.97], [0.94, 0.06]])
    assert heads.confident_labels(p, 0.95).tolist() == [0, -1, 1, -1]


def test_a_rare_class_does_not_vanish_from_the_pseudo_labels():
    rare = torch.cat([torch.full((950,), 0.02), torch.linspace(0.4, 0.9, 50)])
    p = torch.stack([1 - rare, rare], 1)
    assert 1 not in heads.confident_labels(p, 0.95)
    labels = heads.pseudo_labels(p, 0.95)
    assert labels.tolist() == [0] * 950 + [-1] * 38 + [1] * 12


def test_copa_loss(rng):
    plain, strong = rng.normal(size=(2, 6, 4))
    own, peer, target = rng.normal(size=(3, 3, 5))
    y = rng.integers(3, size=6)

    def entropy(features, head):
        return -np.log(softmax(linear(features, head))[range(6), y]).mean()

    expected = entropy(plain, own) + 0.75 * entropy(strong, peer) + 0.25 * entropy(strong, target)
    frozen = [(0.75, T(peer)), (0.25, T(target))]
    found = Objective(None, T(own), frozen=frozen).loss(
        cross_entropy, heads.logits(T(plain), T(own)), T(strong), T(y)
    )
    assert found.item() == pytest.approx(expected)


def test_igd_and_balance(rng):
    p, q = softmax(rng.normal(size=(2, 7, 4)))
    expected = np.mean([np.linalg.norm(a - b, 1) for a, b in zip(p, q, strict=True)])
    assert losses.group_discrepancy(T(p), T(q)).item() == pytest.approx(expected)
    divergence = p.mean(0) @ np.log(p.mean(0) / q[0])
    assert losses.imbalance(T(p), T(q[0])).item() == pytest.approx(divergence, abs=1e-6)


def test_copa_weights_are_the_papers_softmax_and_uniform_below_the_floor():
    z = np.array([0.9, 0.4, 0.6, 0.1])
    u = np.array([weights.agreement_weight(own, z.sum(), 4, 4.0) for own in z])
    np.testing.assert_allclose(u / u.sum(), softmax(z / z.sum()))
    assert weights.agreement_weight(0.1, 0.1, 4, 4.0) == 1


def test_gala_weights_from_the_summed_centroids_are_the_papers_softmax(rng):
    features, p = rng.uniform(size=(5, 20, 8)), softmax(rng.normal(size=(5, 20, 3)))
    target, *sites = (
        [(pp[:, c, None] * f).sum(0) / pp[:, c].sum() for c in range(3)]
        for f, pp in zip(features, p, strict=True)
    )
    cosine = lambda a, b: a @ b / np.linalg.norm(a) / np.linalg.norm(b)  # noqa: E731
    scores = np.array([sum(map(cosine, target, site)) for site in sites])

    own, *others = (
        weights.unit_length(weights.class_sums(T(f), T(pp)))
        for f, pp in zip(features, p, strict=True)
    )
    mean = float(weights.similarity(sum(others) / 4, own).sum())
    found = [float(weights.similarity(centroids, own).sum()) for centroids in others]
    u = np.array([weights.private_weight(5 * value, 5 * mean, 100) for value in found])
    np.testing.assert_allclose(u / u.sum(), softmax(5 * scores))


@given(st.floats(-1e9, 1e9), st.floats(-1e9, 1e9), st.floats(1, 100))
def test_no_weight_escapes_the_ratio(score_, mean, ratio):
    u = weights.private_weight(score_, mean, ratio)
    assert ratio**-0.5 * (1 - 1e-12) <= u <= ratio**0.5 * (1 + 1e-12)


def test_fedavg_weights_follow_the_rows_within_the_ratio():
    u = weights.row_weights({"a": 20_000, "b": 20_000, "c": 20_000, "d": 60_000}, 4.0)
    assert u["d"] / u["a"] == pytest.approx(3)
    u = weights.row_weights({"a": 10, "b": 100, "c": 100_000}, 4.0)
    assert u["c"] / u["a"] == pytest.approx(4)
