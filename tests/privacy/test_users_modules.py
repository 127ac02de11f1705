"""A user's network under DP: it gets right gradients or is refused, and it keeps no row."""

import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from secure_fed import InputError
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import TrainingJob
from secure_fed.privacy import from_opacus  # noqa: F401 - it keeps Opacus from setting up logging
from secure_fed.privacy.extractor import PrivateExtractor
from secure_fed.privacy.independence import check_independent, check_private
from secure_fed.privacy.trainer import PrivateTrainer
from tests.privacy.sites import UnlimitedAccount, model_settings, pinned_draws

ROWS = Rows(torch.rand(5, 4, generator=torch.Generator().manual_seed(0)), torch.arange(5) % 2)
MARKED = Rows.join([Rows(torch.full((1, 4), 77.0), torch.tensor([1])), ROWS])


class Net(nn.Module):
    """`run(net, x)` is its forward pass."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run, self.dense = run, nn.Linear(4, 4)
        self.register_buffer("seen", torch.zeros(4))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(4, 3))


def padded(mode):
    convolution = nn.Conv1d(1, 2, 3, padding=1, padding_mode=mode)
    return lambda: nn.Sequential(nn.Unflatten(1, (1, 4)), convolution, nn.Flatten())


def recurrent(name):
    from opacus import layers

    rnn = getattr(layers if name.startswith("DP") else nn, name)(2, 3, batch_first=True)
    return Net(lambda net, x: net.rnn(x.view(len(x), 2, 2))[0][:, -1], rnn=rnn)


def embedding(**options):
    table = nn.Embedding(10, 3, **options)
    return Net(lambda net, x: net.table((10 * x).long()).mean(1), table=table)


UNUSUAL = {
    "functional": lambda: Net(lambda net, x: F.linear(x, net.dense.weight, net.dense.bias)),
    "used twice": lambda: Net(lambda net, x: net.dense(net.dense(x).tanh())),
    "rows second": lambda: Net(lambda net, x: net.dense(x.expand(3, -1, -1)).mean(0)),
    "view": lambda: Net(lambda net, x: net.dense(x.view(len(x), -1))),
    "tied": tied,
    "old weight_norm": old_weight_norm,
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    "circular": padded("circular"),
    "reflect": padded("reflect"),
    "no bias": lambda: nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3, bias=False)),
    "RMSNorm": lambda: nn.Sequential(nn.Linear(4, 3), nn.RMSNorm(3)),
    "Embedding": lambda: embedding(padding_idx=0),
    "sparse Embedding": lambda: embedding(sparse=True),
    **{name: lambda name=name: recurrent(name) for name in ("DPGRU", "DPLSTM", "GRU")},
}


def preflight(network, keys=None):
    settings = model_settings({"extractor": network}, keys)
    check_private(Extractor(settings).module)
    check_independent(settings)
    return settings


def step(settings, rows, views="plain"):
    """The sum that is noised, and the extractor afterwards."""
    extractor, account = PrivateExtractor(settings), UnlimitedAccount(settings)
    objective = Objective(extractor, extractor.trainable(extractor.initial_head), views)
    with pinned_draws():
        PrivateTrainer(settings, settings.training_rows("a"), account).fit(
            TrainingJob("train", 1, 1), objective, rows
        )
    return torch.cat(account.sums["train"]), extractor


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_network_gets_each_rows_true_gradient_clipped(name):
    settings = preflight(UNUSUAL[name], {"privacy.clip_norm": 0.05})
    extractor, expected = Extractor(settings), 0
    head = extractor.trainable(extractor.initial_head)
    scores = extractor(ROWS.x) @ head[:, :-1].T + head[:, -1]
    for loss in F.cross_entropy(scores, ROWS.y, reduction="none"):
        wanted = [*extractor.parameters(), head]
        found = torch.autograd.grad(loss, wanted, retain_graph=True, materialize_grads=True)
        gradient = torch.cat([part.to_dense().flatten() for part in found]).double()
        expected += gradient * 0.05 / gradient.norm()
    torch.testing.assert_close(step(settings, ROWS)[0], expected, rtol=1e-3, atol=1e-6)
    assert not step(settings, ROWS.take(torch.arange(0)))[0].any()


@pytest.mark.parametrize("kind", [Extractor, PrivateExtractor])
def test_no_rows_give_no_features_and_no_error(kind):
    extractor = kind(model_settings({"extractor": UNUSUAL["view"]}))
    assert extractor.probabilities(ROWS.x[:0], extractor.initial_head).shape == (0, 2)


def observer():
    from torch.ao.quantization import MinMaxObserver

    return nn.Sequential(MinMaxObserver(), nn.Linear(4, 3))


def peak(net, x):
    net.seen.copy_(torch.maximum(net.seen, x.amax(0)))
    return net.dense(x)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda: Net(peak), "changes its own seen"),
        (observer, "changes its own 0.max_val"),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 3)), "changes its own weight_u"),
        (lambda: embedding(max_norm=1.0), r"layer table \(Embedding\).*remove max_norm"),
        (lambda: Net(lambda net, x: net.dense(x).squeeze()), "fails on a batch of one row"),
        (lambda: Net(lambda net, x: net.dense(x).detach()), "fails on a batch of one row"),
        (lambda: Net(lambda net, x: net.dense(x - x.mean(0))), "other features in a batch"),
    ],
)
def test_a_network_that_would_not_train_as_meant_is_refused_by_name(network, message):
    with pytest.raises(InputError, match=message):
        preflight(network)


HIDING_PLACES = {
    "buffer": lambda net, x: net.seen.copy_(x),
    "buffer, unversioned": lambda net, x: net.seen.data.copy_(x),
    "buffer, rebound": lambda net, x: setattr(net, "seen", x),
    "weight": lambda net, x: net.dense.bias.data.add_(x),
    "weight's storage": lambda net, x: setattr(net.dense.bias, "data", x),
    "frozen": lambda net, x: net.dense.requires_grad_(False),
    "attribute": lambda net, x: setattr(net, "gain", float(x[0])),
    "list": lambda net, x: net.past.append(x),
    "array": lambda net, x: net.own.array.fill(float(x[0])),
}


def hiding(place):
    """It acts on a marked row alone, so that no trial on made-up rows shows it."""

    def run(net, x):
        if x.max() > 50:
            HIDING_PLACES[place](net, x[x.amax(1).argmax()].detach().clone())
        return net.dense(x) * net.gain + net.seen + len(net.past) + float(net.own.array[0])

    return lambda: Net(run, gain=1.0, past=[], own=SimpleNamespace(array=np.zeros(1)))


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_row_is_left_nowhere_in_the_network(place):
    settings = preflight(hiding(place))

    def shown(extractor):
        trained = torch.tensor([len(list(extractor.parameters()))])
        return torch.cat(
            [*map(torch.flatten, [*extractor.state().values(), extractor(ROWS.x)]), trained]
        )

    control = Extractor(settings)
    clean = shown(control)
    control.features(MARKED.x)
    assert not torch.equal(shown(control), clean)

    extractor = PrivateExtractor(settings)
    for order in (torch.arange(6), torch.arange(6).flip(0)):
        others = extractor.features(MARKED.x[order])[order][1:]
        assert torch.equal(others, extractor.features(ROWS.x))
    assert torch.equal(shown(extractor), clean)

    (without, first), (with_, second) = step(settings, ROWS), step(settings, MARKED)
    assert torch.dist(without, with_) <= 0.5
    assert torch.equal(shown(first), shown(second))


FAILURES = {
    "raises": lambda h: h[7],
    "exits": lambda h: sys.exit(1),
    "NaN": lambda h: h * torch.nan,
    "infinity": lambda h: h / 0,
    "other width": lambda h: h[:, :1],
}


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("freeze", ["none", "all"])
def test_a_row_on_which_the_network_fails_is_a_zero_for_that_row_alone(failure, freeze):
    def run(net, x):
        return FAILURES[failure](net.dense(x)) if x.max() > 50 else net.dense(x)

    settings = preflight(lambda: Net(run), {"model.freeze": freeze})
    without, with_ = (
        step(settings, Rows(PrivateExtractor(settings).prepare(rows.x), rows.y))[0]
        for rows in (ROWS, MARKED)
    )
    assert without.any()
    torch.testing.assert_close(with_, without, rtol=0, atol=1e-12)


def test_a_strong_view_that_fails_on_a_row_costs_that_row_alone():
    def view(row):
        assert row.max() < 50
        return row + torch.randn_like(row)

    settings = model_settings({"name": "mlp"}, {"training.strong_view": view})
    without, with_ = (step(settings, rows, "both")[0] for rows in (ROWS, MARKED))
    assert without.any()
    assert torch.equal(with_, without)


def test_a_network_that_mixes_rows_only_when_one_is_marked_gets_no_chance_to():
    settings = preflight(lambda: Net(lambda net, x: net.dense(x) * (-9 if x.max() > 50 else 1)))
    control, extractor = Extractor(settings), PrivateExtractor(settings)
    assert not torch.allclose(control.features(MARKED.x)[1:], control.features(ROWS.x))
    assert torch.equal(extractor.features(MARKED.x)[1:], extractor.features(ROWS.x))
    assert torch.dist(step(settings, ROWS)[0], step(settings, MARKED)[0]) <= 0.5
