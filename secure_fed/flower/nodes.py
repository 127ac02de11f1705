"""Carry a sum's requests from the server as Flower messages, and take the replies as answers."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from secure_fed.aggregation import ProtocolError, Roster, Sum
from secure_fed.flower import records
from secure_fed.flower.records import KEY, REFUSED, RESTARTED, WHO

_DIGEST_BYTES = 32

log = logging.getLogger("flwr")


class Nodes:
    """Sends a sum's requests to Flower's nodes, and knows which client each node claims to be.

    That claim only routes requests. An answer counts only if the client has signed it.
    """

    def __init__(self, grid: Grid, roster: Roster, timeout: float) -> None:
        self._grid, self._roster, self._timeout = grid, roster, timeout
        self._names: dict[int, str] = {}
        self._run_configs: Counter[bytes] = Counter()  # the digests that the nodes have reported
        self.has_refusal = False  # whether a node has refused since the last `choose`
        self._chosen: dict[int, Message] = {}  # by node: what the strategy wants it to be sent

    def wait_for_threshold(self) -> None:
        """Wait until enough nodes for a sum are connected, or the timeout has passed."""
        end, needed = time.monotonic() + self._timeout, self._roster.threshold
        while len(list(self._grid.get_node_ids())) < needed and time.monotonic() < end:
            time.sleep(0.5)

    def choose(self, messages: Sequence[Message]) -> bool:
        """Take the recipients of the next sum. Returns whether one is new, and so has no keys."""
        chosen = {message.metadata.dst_node_id: message for message in messages}
        unknown = [_carrying(WHO, chosen[node]) for node in chosen.keys() - self._names.keys()]
        known, self.has_refusal = len(self._names), False
        for node, answer in self._answers(self.send(unknown)):
            if (name := answer[_DIGEST_BYTES:].decode(errors="replace")) in self._roster.clients:
                self._names[node] = name
                self._run_configs[answer[:_DIGEST_BYTES]] += 1
        self._chosen = {node: message for node, message in chosen.items() if node in self._names}
        return len(self._names) > known

    def choose_again(self, message: Message) -> None:
        """Wait for the nodes, and address `message` to all of them. One may have a new id."""
        self.wait_for_threshold()
        kind = message.metadata.message_type
        self.choose([Message(message.content, node, kind) for node in self._grid.get_node_ids()])

    @property
    def present(self) -> set[str]:
        """The clients among the chosen nodes."""
        return {self._names[node] for node in self._chosen}

    @property
    def run_config(self) -> bytes:
        """The digest of the run's config, as most nodes have it. A strategy is not given it."""
        return max(self._run_configs, key=self._run_configs.__getitem__, default=b"")

    def messages(self, requests: Mapping[str, bytes], *, with_content: bool) -> list[Message]:
        """Wrap each request in a message. `with_content` adds the model and the config."""
        return [
            _carrying(requests[self._names[node]], message, with_content=with_content)
            for node, message in self._chosen.items()
            if self._names[node] in requests
        ]

    def send(self, messages: Sequence[Message]) -> Iterable[Message]:
        """Send the messages, and return the replies that come in time."""
        return self._grid.send_and_receive(messages, timeout=self._timeout) if messages else []

    def deliver(self, replies: Iterable[Message], sum_: Sum[Any]) -> None:
        """Pass the replies to the sum, and log those that are not valid answers."""
        for node, answer in self._answers(replies):
            try:
                sum_.receive(self._names.get(node, f"node {node}"), answer)
            except ProtocolError as error:
                log.warning("secure-fed: %s", error)

    def _answers(self, replies: Iterable[Message]) -> Iterator[tuple[int, bytes]]:
        for reply in replies:
            node = reply.metadata.src_node_id
            who = self._names.get(node, f"node {node}")
            reason = reply.error.reason if reply.has_error() else None
            if not reply.has_error() and (answer := records.unwrapped(reply.content)) is not None:
                yield node, answer
            elif not reply.has_error():
                self.has_refusal = True
                log.warning("secure-fed: %s's answer is plain, and is not used; add the mod", who)
            elif reason == REFUSED:
                self.has_refusal = True
                log.warning("secure-fed: %s refused; only its own log says why", who)
            elif reason == RESTARTED:
                log.warning("secure-fed: %s has restarted, and needs fresh keys", who)
            else:
                log.warning("secure-fed: %s failed with %.200r; see its log", who, reason)


def _carrying(request: bytes, message: Message, *, with_content: bool = False) -> Message:
    given = message.content if with_content else {}
    content = RecordDict({**given, KEY: records.wrapped(request)})
    return Message(content, message.metadata.dst_node_id, message.metadata.message_type)
