"""All that leaves a Flower node: its name, a sum's messages, or one of two fixed words."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from secure_fed.aggregation import Call, ProtocolError, Weighted
from secure_fed.aggregation.errors import SERVER, MissingKeysError
from secure_fed.errors import SecureFedError
from secure_fed.flower import records, reply
from secure_fed.flower.client import NodeClient
from secure_fed.flower.records import KEY, REFUSED, RESTARTED, WHO, FlowerTask

Next = Callable[[Message, Context], Message]
Mod = Callable[[Message, Context, Next], Message]

log = logging.getLogger("flwr")


class SecureClientApp(ClientApp):
    """A `ClientApp` whose results leave only inside a sum.

    It runs `secure_aggregation_mod` around the whole app: its `mods`, its functions and its
    `lifespan`. So none of them can send the server an answer or the text of an error.

    Args:
        client_fn: A function that makes a client, as for `ClientApp`.
        mods: Other mods, as for `ClientApp`. They run inside the secure aggregation.
    """

    def __init__(
        self,
        client_fn: Callable[[Context], Any] | None = None,
        mods: Sequence[Mod] | None = None,
    ) -> None:
        others = [mod for mod in mods or () if mod is not secure_aggregation_mod]
        super().__init__(client_fn, others)

    def __call__(self, message: Message, context: Context) -> Message:
        """Answer one message from the server."""
        return secure_aggregation_mod(message, context, super().__call__)


def secure_aggregation_mod(message: Message, context: Context, call_next: Next) -> Message:
    """Answer through a secure sum, as the first mod of a `ClientApp`. Prefer `SecureClientApp`.

    Flower runs `@app.lifespan()` outside all mods, and sends the text of its errors to the server.
    An app that has a lifespan must therefore be a `SecureClientApp`.

    The node's config must have `secure-fed`: a folder with the node's `key.pem` and the
    `roster.toml`. The record of its sums is kept there too. A failure is logged at the node, and
    the server is told only "refused", or "restarted" if the node has lost its keys.

    Args:
        message: The server's message.
        context: The node's context, with its config and its saved state.
        call_next: The rest of the app, which is called only for a sum's upload.

    Returns:
        A message of the sum, or an error that holds one of those two words. Nothing is raised.
    """
    try:
        content = RecordDict({KEY: records.wrapped(_answer(message, context, call_next))})
        return Message(content, reply_to=message)
    except Exception as error:  # Flower would send its class and text, which depend on the data
        log.error("secure-fed: %s", error, exc_info=not isinstance(error, SecureFedError))
        word = RESTARTED if isinstance(error, MissingKeysError) else REFUSED
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, word), reply_to=message)


def _answer(message: Message, context: Context, call_next: Next) -> bytes:
    category = message.metadata.message_type.partition(".")[0]
    if category not in (MessageType.TRAIN, MessageType.EVALUATE):
        raise ProtocolError(SERVER, f"it sends a {category!r}; a node only trains and evaluates")
    request = records.unwrapped(message.content)
    if request is None:
        fix = "wrap its strategy in SecureAggregation"
        raise ProtocolError(SERVER, f"it asks for a plain answer; {fix}")
    message.content = RecordDict({k: v for k, v in message.content.items() if k != KEY})
    message.metadata.group_id = ""  # no digest covers it, so it could differ between the nodes
    client = NodeClient(message, context)
    if request == WHO:
        return records.config_digest(context.run_config) + client.name.encode()

    def values(call: Call) -> Weighted:
        model = reply.model_of(message.content, call)
        try:
            answer = call_next(message, context)
        except MissingKeysError as error:  # from the app, it must not choose the node's word
            raise SecureFedError(str(error)) from error
        if answer.has_error():
            raise SecureFedError(f"the app answered with an error: {answer.error.reason}")
        weighted_by = msgspec.msgpack.decode(call.broadcast, type=FlowerTask).weighted_by
        weight = reply.weight_of(answer.content, weighted_by, client.name)
        changes = reply.changes(model, answer.content, client.name)
        metrics = reply.metrics(answer.content, call, weight, client.roster_record.secret)
        return Weighted(changes | metrics, weight)

    answer = client.respond(request, values)
    context.state[KEY] = records.wrapped(client.save())
    return answer
