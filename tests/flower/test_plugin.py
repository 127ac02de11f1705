"""The mod and the strategy, with Flower's real classes and a grid in memory."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as strategies
from flwr.serverapp.strategy import FedAdam, FedAvg, FedMedian, FedProx, Krum

from secure_fed import InputError
from secure_fed.flower import SecureClientApp, secure_aggregation_mod
from tests.flower.grid import MODEL, ROWS, Grid, arrays, make_app, secured


@pytest.mark.parametrize(
    ("inner", "threshold", "bits", "trips", "error"),
    [(FedAvg, 4, 32, 9, 1e-6), (FedAvg, 3, 16, 22, 3e-4), (FedAdam, 4, 32, 9, 1e-4)],
)
def test_the_model_and_the_metrics_are_the_plain_ones(
    tmp_path, inner, threshold, bits, trips, error
):
    plain, grid = Grid(tmp_path / "plain", make_app()), secured(tmp_path, threshold)
    expected = plain.train(inner())
    model = grid.train(grid.secure(inner(), bits=bits, metrics={"loss": 10, "absent": 1}))
    np.testing.assert_allclose(model["weight"], expected["weight"], atol=error)
    assert {k: (v.dtype, v.shape) for k, v in model.items()} == {
        k: (v.dtype, v.shape) for k, v in MODEL.items()
    }
    if inner is FedAvg:
        assert (model["norm.num_batches_tracked"], model["norm.running_var"].min() >= 0) == (
            1500,
            1,
        )
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        ours, theirs = (dict(getattr(each.result, kind)[3]) for each in (grid, plain))
        assert ours == pytest.approx(theirs, abs=1e-5)
    assert (grid.trips, grid.nothing_is_plain()) == (trips, True)


def test_the_mod_gives_a_plain_strategy_nothing(tmp_path):
    grid = secured(tmp_path)
    assert grid.train(FedAvg()) == {}
    grid.send_and_receive([Message(RecordDict(), 1, "query")], None)
    assert len(grid.replies) == 25
    assert all(reply.has_error() for reply in grid.replies)


def test_the_strategy_uses_no_plain_answer(tmp_path, caplog):
    app = ClientApp()
    app.train()(lambda message, _: Message(RecordDict({"a": arrays(MODEL)}), reply_to=message))
    grid = Grid(tmp_path, app)
    assert grid.train(grid.secure(FedAvg())) == {}
    assert "add the mod" in caplog.text


@pytest.mark.parametrize("kind", [ClientApp, SecureClientApp])
def test_the_mod_may_be_listed_among_an_apps_mods(tmp_path, kind):
    grid = Grid(tmp_path, make_app(kind, mods=[secure_aggregation_mod]))
    assert grid.train(grid.secure(FedAvg()))["norm.num_batches_tracked"] == 1500
    assert grid.nothing_is_plain()


def failing(node, model):
    raise KeyError("patient 4711")


@pytest.mark.parametrize(
    "change",
    [
        lambda node, model: model | {"weight": model["weight"][0]},
        lambda node, model: {f"module.{name}": array for name, array in model.items()},
        failing,
    ],
)
def test_a_client_that_fails_is_a_dropout_and_does_not_say_why(tmp_path, change):
    grid = secured(tmp_path, 3, change=lambda n, model: change(n, model) if n == 1 else model)
    plain = Grid(tmp_path / "plain", make_app())
    del plain.contexts[1]
    model, expected = grid.train(grid.secure(FedAvg())), plain.train(FedAvg())
    np.testing.assert_allclose(model["weight"], expected["weight"], atol=1e-6)
    assert set(grid.errors()) == {"refused"}


def test_by_default_no_sum_opens_without_every_node(tmp_path):
    grid = secured(tmp_path, change=lambda n, model: failing(n, model) if n == 1 else model)
    assert grid.train(grid.secure(FedAvg()), 1) == {}
    with pytest.raises(InputError, match="samples 3 nodes, and a sum needs 4"):
        grid.train(grid.secure(FedAvg(fraction_train=0.75)))


class Decaying(FedAvg):
    def configure_train(self, server_round, model, config, grid):
        halved = {name: array.numpy() for name, array in model.items()}
        halved["weight"] = halved["weight"] / 2
        return super().configure_train(server_round, arrays(halved), config, grid)


MASK = np.array([0, -np.inf, np.nan], np.float32)


@pytest.mark.parametrize(
    ("inner", "options"),
    [
        (FedAvg, {"train_config": ConfigRecord({"rate": np.cos(0.3), "rates": [np.cos(1)]})}),
        (lambda: FedProx(proximal_mu=np.float64(0.01)), {}),
        (FedAvg, {"model": MODEL | {"mask": MASK, "flags": np.array([True, False])}}),
        (Decaying, {}),
    ],
)
def test_what_plain_flower_takes_gives_the_same_model(tmp_path, inner, options):
    plain, grid = Grid(tmp_path / "plain", make_app()), secured(tmp_path)
    expected, model = plain.train(inner(), **options), grid.train(grid.secure(inner()), **options)
    assert model.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(model[name], array, rtol=1e-6, atol=1e-6)


def test_an_array_that_the_replies_leave_out_is_unchanged(tmp_path):
    grid = secured(tmp_path, change=lambda node, model: {"weight": model["weight"]})
    expected = Grid(tmp_path / "plain", make_app()).train(FedAvg(), 1)
    model = grid.train(grid.secure(FedAvg()), 1)
    np.testing.assert_allclose(model["weight"], expected["weight"], atol=1e-6)
    assert (model["norm.running_var"] == MODEL["norm.running_var"]).all()


def test_a_list_is_averaged_and_a_metric_that_does_not_fit_costs_only_itself(tmp_path):
    metrics = {"recalls": [0.25, 0.5], "auc": float("nan"), "other": [1, 2]}
    grid = secured(tmp_path, report=lambda node: metrics)
    bounds = {"recalls": [1, 1], "auc": 1, "other": 5}
    assert grid.train(grid.secure(FedAvg(), metrics=bounds), 1)
    means = dict(grid.result.train_metrics_clientapp[1])
    assert means == {"recalls": pytest.approx([0.25, 0.5])}
    with pytest.raises(InputError, match="the bound of the metric 'recalls'"):
        grid.secure(FedAvg(), metrics={"recalls": [1, 2]})


def test_flowers_client_side_clipping_works_around_it_and_other_uses_are_explained(tmp_path):
    def private(inner, kind=strategies.DifferentialPrivacyClientSideFixedClipping):
        return kind(inner, 0.0, 1.0, len(ROWS))

    options = {"mods": [fixedclipping_mod]}
    options["change"] = lambda node, model: model | {"norm.num_batches_tracked": np.zeros(1)}
    start = MODEL | {"norm.num_batches_tracked": np.zeros(1)}
    grid, plain = secured(tmp_path, **options), Grid(tmp_path / "plain", make_app(**options))
    model = grid.train(private(grid.secure(FedAvg())), model=start)
    expected = plain.train(private(FedAvg()), model=start)
    np.testing.assert_allclose(model["weight"], expected["weight"], atol=1e-6)
    with pytest.raises(InputError, match="goes around SecureAggregation"):
        grid.secure(private(FedAvg()))
    grid = secured(tmp_path / "server-side")
    server_side = strategies.DifferentialPrivacyServerSideFixedClipping
    with pytest.raises(TypeError, match="cannot read a client's update"):
        grid.train(private(grid.secure(FedAvg()), server_side), model=start)


def test_adaptive_clipping_is_refused_and_does_not_adapt_to_nothing(tmp_path, caplog):
    grid = secured(tmp_path, mods=[adaptiveclipping_mod])
    adaptive = strategies.DifferentialPrivacyClientSideAdaptiveClipping
    start = MODEL | {"norm.num_batches_tracked": np.zeros(1)}
    assert grid.train(adaptive(grid.secure(FedAvg()), 0.0, len(ROWS)), 1, start) == {}
    assert "use fixed clipping" in caplog.text


def test_a_client_that_is_shown_another_model_does_not_train(tmp_path):
    trained = []
    grid = secured(tmp_path, change=lambda node, model: trained.append(node) or model)

    def swap(message):
        if message.metadata.dst_node_id == 2 and "arrays" in message.content:
            message.content["arrays"] = arrays(MODEL | {"weight": MODEL["weight"] * 0})
        return message

    grid.on_the_way = swap
    assert grid.train(grid.secure(FedAvg()), 1) == {}
    assert sorted(trained) == [1, 3, 4]


def test_a_node_whose_state_is_put_back_costs_no_round(tmp_path):
    trained, states = [], []
    grid = secured(tmp_path, change=lambda node, model: trained.append(node) or model)

    def put_back(message):
        if message.metadata.dst_node_id == 1 and "arrays" in message.content:
            states.append(grid.contexts[1].state["secure-fed"])
            if len(states) == 2:
                grid.contexts[1].state["secure-fed"] = states[0]
        return message

    grid.on_the_way = put_back
    assert grid.train(grid.secure(FedAvg()))["norm.num_batches_tracked"] == 1500
    assert (grid.errors(), sorted(trained)) == (["restarted"], sorted([*ROWS] * 3))


@pytest.mark.parametrize(("repeats", "batches"), [(3, 1500), (1, 1000)])
def test_a_sum_is_repeated_while_a_nodes_link_fails(tmp_path, repeats, batches):
    trained, lost = [], []
    grid = secured(tmp_path, change=lambda node, model: trained.append(node) or model)

    def lose_two(message):
        is_upload = message.metadata.dst_node_id == 2 and "arrays" in message.content
        return lost.append(message) if is_upload and len(lost) < 2 else message

    grid.on_the_way = lose_two
    model = grid.train(grid.secure(FedAvg(), repeats=repeats))
    assert (model["norm.num_batches_tracked"], trained.count(1)) == (batches, 3)


def test_bounds_that_round_the_updates_away_draw_a_warning(tmp_path, caplog):
    grid = secured(tmp_path)
    grid.train(grid.secure(FedAvg(), bits=16, bound=1000), 1)
    assert "steps of the grid" in caplog.text


@pytest.mark.parametrize("inner", [FedMedian, Krum])
def test_a_strategy_that_needs_each_update_is_refused(tmp_path, inner):
    with pytest.raises(InputError, match=inner.__name__):
        secured(tmp_path).secure(inner())


def test_a_node_keeps_the_vector_of_its_latest_run_only(tmp_path):
    grid, kept = secured(tmp_path), []
    for _ in range(2):
        grid.train(grid.secure(FedAvg()), 1)
        kept += (tmp_path / "c1/record").glob("*.vector")
        grid.next_run()
    assert [path.exists() for path in kept] == [False, True]
