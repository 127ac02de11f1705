"""The mod and the strategy, with Flower's real classes and a grid in memory."""

from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("flwr", reason="its pins conflict with ours; test_example.py runs these")

from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedMedian, Krum
from flwr.supercore.task_identity import TaskIdentity

from secure_fed import InputError
from secure_fed.aggregation import Roster, SigningKey
from secure_fed.flower import SecureAggregation, secure_aggregation_mod

ROWS = {1: 60_000, 2: 500, 3: 20_000, 4: 7_000}
MODEL = {
    "weight": np.linspace(-1, 1, 5000, dtype=np.float32).reshape(50, 100),
    "norm.running_var": np.full(3, 1e-9, np.float32),
    "norm.num_batches_tracked": np.array(0),
}


def arrays(model):
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in model.items()})


def make_app(mods, change=lambda node, model: model):
    app = ClientApp(mods=mods)

    def reply(message, context, **records):
        metrics = MetricRecord({"num-examples": ROWS[context.node_id], "loss": context.node_id})
        return Message(RecordDict({"metrics": metrics, **records}), reply_to=message)

    @app.train()
    def train(message, context):
        model = {name: array.numpy() for name, array in message.content["arrays"].items()}
        model["weight"] = model["weight"] + np.sin(context.node_id * model["weight"]) / 10
        model["norm.running_var"] = model["norm.running_var"] * 0
        model["norm.num_batches_tracked"] = model["norm.num_batches_tracked"] + 500
        return reply(message, context, arrays=arrays(change(context.node_id, model)))

    app.evaluate()(reply)
    app.query()(lambda message, context: reply(message, context, arrays=arrays(MODEL)))
    return app


class Grid:
    def __init__(self, folder, app, threshold=4):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 7
        self.folder, self.app, self.run = folder, app, SimpleNamespace(run_id=7)
        keys = {name: SigningKey.generate() for name in ("server", *(f"c{n}" for n in ROWS))}
        public = {name: key.public for name, key in keys.items()}
        roster = Roster("test", public.pop("server"), public, threshold)
        for name, key in keys.items():
            key.save(folder / name / "key.pem")
            roster.save(folder / name / "roster.toml")
        self.contexts = {
            node: Context(7, node, {"secure-fed": str(folder / f"c{node}")}, RecordDict(), {})
            for node in ROWS
        }
        self.replies, self.trips, self.on_the_way = [], 0, lambda message: message

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, timeout):
        replies = [
            self.app(sent, self.contexts[message.metadata.dst_node_id])
            for message in messages
            if (sent := self.on_the_way(message))
        ]
        self.replies, self.trips = self.replies + replies, self.trips + bool(replies)
        return replies

    def secure(self, inner, **more):
        files = self.folder / "server/roster.toml", self.folder / "server/key.pem"
        return SecureAggregation(inner, *files, **{"bound": 0.2, "max_weight": 60_000} | more)

    def train(self, strategy, rounds=3):
        self.result = strategy.start(self, arrays(MODEL), rounds)
        return {name: array.numpy() for name, array in self.result.arrays.items()}

    def nothing_is_plain(self):
        return all(r.has_error() or list(r.content) == ["secure-fed"] for r in self.replies)


def secured(folder, threshold=4, **more):
    return Grid(folder, make_app([secure_aggregation_mod], **more), threshold)


@pytest.mark.parametrize(
    ("inner", "threshold", "bits", "trips", "error"),
    [(FedAvg, 4, 32, 8, 1e-6), (FedAvg, 3, 16, 21, 3e-4), (FedAdam, 4, 32, 8, 1e-4)],
)
def test_the_model_and_the_metrics_are_the_plain_ones(
    tmp_path, inner, threshold, bits, trips, error
):
    plain, grid = Grid(tmp_path / "plain", make_app([])), secured(tmp_path, threshold)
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


def failing(node, model):
    raise KeyError("patient 4711")


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda node, model: model | {"weight": model["weight"] + 1}, "BoundError"),
        (lambda node, model: model | {"weight": model["weight"] * np.nan}, "BoundError"),
        (lambda node, model: model | {"weight": model["weight"][0]}, "ShapeError"),
        (failing, "KeyError"),
    ],
)
def test_a_client_that_fails_is_a_dropout_and_says_only_the_kind(tmp_path, change, told):
    grid = secured(tmp_path, 3, change=lambda n, model: change(n, model) if n == 1 else model)
    plain = Grid(tmp_path / "plain", make_app([]))
    del plain.contexts[1]
    model, expected = grid.train(grid.secure(FedAvg())), plain.train(FedAvg())
    np.testing.assert_allclose(model["weight"], expected["weight"], atol=1e-6)
    assert {reply.error.reason for reply in grid.replies if reply.has_error()} == {told}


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


def test_a_node_whose_state_is_put_back_costs_one_round(tmp_path):
    grid, states = secured(tmp_path), []

    def put_back(message):
        if message.metadata.dst_node_id == 1 and "arrays" in message.content:
            states.append(grid.contexts[1].state["secure-fed"])
            if len(states) == 2:
                grid.contexts[1].state["secure-fed"] = states[0]
        return message

    grid.on_the_way = put_back
    assert grid.train(grid.secure(FedAvg()))["norm.num_batches_tracked"] == 1000


def test_bounds_that_round_the_updates_away_draw_a_warning(tmp_path, caplog):
    grid = secured(tmp_path)
    grid.train(grid.secure(FedAvg(), bits=16, bound=1000), 1)
    assert "steps of the grid" in caplog.text


@pytest.mark.parametrize("inner", [FedMedian, Krum])
def test_a_strategy_that_needs_each_update_is_refused(tmp_path, inner):
    with pytest.raises(InputError, match=inner.__name__):
        secured(tmp_path).secure(inner())
