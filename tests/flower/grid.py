"""A small app, and a grid in memory that carries Flower's real messages to its nodes."""

from types import SimpleNamespace

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.supercore.task_identity import TaskIdentity

from secure_fed.aggregation import Roster, SigningKey
from secure_fed.flower import SecureAggregation, SecureClientApp

ROWS = {1: 60_000, 2: 500, 3: 20_000, 4: 7_000}
MODEL = {
    "weight": np.linspace(-1, 1, 5000, dtype=np.float32).reshape(50, 100),
    "norm.running_var": np.full(3, 1e-9, np.float32),
    "norm.num_batches_tracked": np.array(0),
}


def arrays(model):
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in model.items()})


def make_app(kind=ClientApp, change=lambda node, model: model, report=lambda node: {}, mods=()):
    app = kind(mods=list(mods))

    def reply(message, context, **records):
        node = context.node_id
        metrics = MetricRecord({"num-examples": ROWS[node], "loss": node} | report(node))
        return Message(RecordDict({"metrics": metrics, **records}), reply_to=message)

    @app.train()
    def train(message, context):
        model = {name: array.numpy() for name, array in message.content["arrays"].items()}
        model["weight"] = model["weight"] + np.sin(context.node_id * model["weight"]) / 10
        model["norm.running_var"] = model["norm.running_var"] * 0
        model["norm.num_batches_tracked"] = model["norm.num_batches_tracked"] + 500
        return reply(message, context, arrays=arrays(change(context.node_id, model)))

    app.evaluate()(reply)
    app.query()(reply)
    return app


class Grid:
    def __init__(self, folder, app, threshold=None):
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
        replies = [self.answer(sent) for message in messages if (sent := self.on_the_way(message))]
        self.replies, self.trips = self.replies + replies, self.trips + bool(replies)
        return replies

    def answer(self, message):
        """As a SuperNode does, which sends the server the text of any error."""
        message.content = recorddict_from_proto(recorddict_to_proto(message.content))
        try:
            return self.app(message, self.contexts[message.metadata.dst_node_id])
        except Exception as error:
            return Message(Error(2, f"{type(error)}: {error}"), reply_to=message)

    def next_run(self):
        """Begin another Flower run with the same nodes."""
        self.run.run_id += 1
        self.replies = []
        for context in self.contexts.values():
            context.run_id, context.state = self.run.run_id, RecordDict()

    def errors(self):
        return [reply.error.reason for reply in self.replies if reply.has_error()]

    def secure(self, inner, **more):
        files = self.folder / "server/roster.toml", self.folder / "server/key.pem"
        return SecureAggregation(inner, *files, **{"bound": 0.2, "max_weight": 60_000} | more)

    def train(self, strategy, rounds=3, model=MODEL, **options):
        self.result = strategy.start(self, arrays(model), rounds, **options)
        return {name: array.numpy() for name, array in self.result.arrays.items()}

    def nothing_is_plain(self):
        return all(r.has_error() or list(r.content) == ["secure-fed"] for r in self.replies)


def secured(folder, threshold=None, **more):
    return Grid(folder, make_app(SecureClientApp, **more), threshold)
