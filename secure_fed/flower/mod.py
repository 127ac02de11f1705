"""The client mod. Of the app's own answer to a training or evaluation message, nothing leaves."""

import logging
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode
from numpy.typing import ArrayLike

from secure_fed.aggregation import (
    Call,
    Client,
    ProtocolError,
    Roster,
    ShapeError,
    SigningKey,
    StaleStateError,
    Weighted,
)
from secure_fed.aggregation.errors import SERVER
from secure_fed.errors import InputError, SecureFedError
from secure_fed.flower import records
from secure_fed.flower.records import ARRAY, KEY, METRIC, REPORTED, WHO, Task

Next = Callable[[Message, Context], Message]

log = logging.getLogger("flwr")


def secure_aggregation_mod(message: Message, context: Context, call_next: Next) -> Message:
    """Give it to `ClientApp(mods=[...])` before any other mod.

    The node's config must have `secure-fed`: a folder with the node's `key.pem` and the
    `roster.toml`. The record of its sums is kept there too. A failure is logged at the node, and
    the server is told only the name of its class.
    """
    try:
        if message.metadata.message_type.partition(".")[0] == MessageType.QUERY:
            return _without_arrays(call_next(message, context))
        content = RecordDict({KEY: records.wrapped(_answer(message, context, call_next))})
        return Message(content, reply_to=message)
    except Exception as error:  # Flower would send its text, which may quote the client's data
        log.error("secure-fed: %s", error, exc_info=not isinstance(error, SecureFedError))
        refusal = Error(ErrorCode.MOD_FAILED_PRECONDITION, type(error).__name__)
        return Message(refusal, reply_to=message)


def _without_arrays(reply: Message) -> Message:
    if reply.has_content() and reply.content.array_records:
        raise InputError("the answer to a query holds arrays; those leave only within a sum")
    return reply


def _answer(message: Message, context: Context, call_next: Next) -> bytes:
    request = records.unwrapped(message.content)
    if request is None:
        fix = "wrap its strategy in SecureAggregation"
        raise ProtocolError(SERVER, f"it asks for a plain answer; {fix}")
    client = _client(context)
    if request == WHO:
        return client.name.encode()
    kind = message.metadata.message_type
    message.content = RecordDict({k: v for k, v in message.content.items() if k != KEY})

    def values(call: Call) -> Weighted:
        task = msgspec.msgpack.decode(call.broadcast, type=Task)
        if task.message != records.message_digest(kind, message.content):
            raise ProtocolError(SERVER, "the model or the config is not the one that it signed")
        # Copies, since the app may change the message's records in place.
        before = {
            k: a.numpy() for r in message.content.array_records.values() for k, a in r.items()
        }
        reply = call_next(message, context)
        if reply.has_error():
            raise SecureFedError(f"the app answered with an error: {reply.error.reason}")
        return _summands(client.name, call, task, before, reply.content)

    answer = client.respond(request, values)
    context.state[KEY] = records.wrapped(client.save())
    return answer


def _client(context: Context) -> Client:
    """From the node's own config alone: the run's config is the server's to choose."""
    if not isinstance(given := context.node_config.get(KEY), str):
        raise InputError(f"""this node has no keys; start it with --node-config '{KEY}="DIR"'""")
    folder = Path(given)
    roster = records.for_run(Roster.load(folder / "roster.toml"), context.run_id)
    key = SigningKey.load(folder / "key.pem")
    name = next((name for name, public in roster.clients.items() if public == key.public), None)
    if name is None:
        raise InputError(f"{folder / 'roster.toml'} lacks this node's key; add {key.public}")
    state = records.unwrapped(context.state) or b""
    try:
        return Client(roster, name, key, record=folder / "record", state=state)
    except StaleStateError:  # as after a crash. With no secrets, it waits for fresh keys.
        return Client(roster, name, key, record=folder / "record")


def _summands(
    client: str, call: Call, task: Task, before: dict[str, ArrayLike], reply: RecordDict
) -> Weighted:
    """The change to each array, and each metric that the server names."""
    metrics = {k: v for record in reply.metric_records.values() for k, v in record.items()}
    after = {k: a for record in reply.array_records.values() for k, a in record.items()}
    weight = metrics.get(task.weighted_by)
    if not isinstance(weight, int | float):
        raise ShapeError(client, f"its answer has no number {task.weighted_by!r}; add that metric")
    values: dict[str, ArrayLike] = {}
    for name, shape in call.shapes.items():
        if name.startswith(ARRAY):
            key = name.removeprefix(ARRAY)
            if key not in after or key not in before or tuple(after[key].shape) != shape:
                raise ShapeError(client, f"its answer has no array {key!r} of shape {shape}")
            new = after[key].numpy()
            precise = np.promote_types(new.dtype, np.float32)
            values[name] = np.subtract(new, before[key], dtype=precise)
        elif name.startswith(METRIC):
            values[name] = metrics.get(name.removeprefix(METRIC), 0)
        else:
            values[name] = name.removeprefix(REPORTED) in metrics
    return Weighted(values, weight)
