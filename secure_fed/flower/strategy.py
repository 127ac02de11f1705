"""The strategy wrapper. The strategy within it sees one answer a round: the clients' mean."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count

import msgspec
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid, strategy

from secure_fed.aggregation import Result, Roster, Server, SigningKey, Sum, SumFailedError
from secure_fed.errors import InputError
from secure_fed.flower import records
from secure_fed.flower.nodes import Nodes
from secure_fed.flower.summands import Arrays, Summands

_NEED_EACH_UPDATE = (
    strategy.Bulyan,
    strategy.FedMedian,
    strategy.FedTrimmedAvg,
    strategy.FedXgbBagging,
    strategy.FedXgbCyclic,
    strategy.MultiKrum,
    strategy.QFedAvg,
)

log = logging.getLogger("flwr")


@dataclass(frozen=True)
class _Round:
    """A sum that waits for the uploads."""

    sum: Sum[Arrays]
    summands: Summands
    nodes: Nodes
    asked: Message


class SecureAggregation(strategy.Strategy):  # type: ignore[misc]
    """Runs a strategy on sums, for clients that have `secure_aggregation_mod`.

    Args:
        inner: `FedAvg`, or a subclass that needs only the weighted mean, such as `FedAdam`.
        roster: The file that pins every party's key, as each node has it.
        key: The file with the server's own key.
        bound: The most that a value of the model may change at a client in one round. It may be
            given for each array. A client that exceeds it drops out of that round.
        max_weight: The most examples that a client may report.
        bits: 32, or 16 for half the upload. Both bounds must then be close to the real sizes.
        metrics: The metrics to average, each with the most that it can be. No other leaves a
            client, and without any there are no rounds of evaluation.
        timeout: Seconds to wait for nodes to connect, and for answers that need no training.

    A round whose sum fails is logged, and changes nothing.
    """

    def __init__(
        self,
        inner: strategy.FedAvg,
        roster: str | os.PathLike[str],
        key: str | os.PathLike[str],
        *,
        bound: float | Mapping[str, float],
        max_weight: float,
        bits: int = 32,
        metrics: Mapping[str, float] | None = None,
        timeout: float = 600,
    ) -> None:
        if not isinstance(inner, strategy.FedAvg) or isinstance(inner, _NEED_EACH_UPDATE):
            raise InputError(
                f"{type(inner).__name__} needs each client's own answer, and a sum hides those; "
                "use FedAvg, or a strategy that works from its weighted mean"
            )
        self._inner, self._timeout, self._numbers = inner, timeout, count(1)
        self._roster, self._key = Roster.load(roster), SigningKey.load(key)
        self._summands = Summands({}, bound, bits, dict(metrics or {}), max_weight)
        self._run: tuple[Server, Nodes] | None = None
        self._round: _Round | None = None

    def summary(self) -> None:
        """Log the roster, and then the inner strategy's settings."""
        roster, text = self._roster, "\t├──> Secure aggregation: %d of %d clients, roster %s"
        log.info(text, roster.threshold, len(roster.clients), roster.fingerprint[:16])
        if not self._summands.metrics:
            log.info("\t├──> No metrics are named, so the clients do not evaluate")
        self._inner.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Agree any keys that are lacking, and ask for masked updates."""
        self._join(grid)[1].wait_for_threshold()
        messages = self._inner.configure_train(server_round, arrays, config, grid)
        model = {name: array.numpy() for name, array in arrays.items()}
        return self._begin(list(messages), replace(self._summands, model=model), grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Open the sum, and give the inner strategy its mean."""
        round_, self._round = self._round, None
        if round_ is None or (result := _opened(round_, replies)) is None:
            return None, None
        round_.summands.warn_if_rounded_away(result, len(self._roster.clients))
        arrays, metrics = self._inner.aggregate_train(server_round, [self._mean(round_, result)])
        return arrays and round_.summands.in_own_types(arrays), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Ask for masked metrics."""
        if not self._summands.metrics:
            return []
        messages = self._inner.configure_evaluate(server_round, arrays, config, grid)
        return self._begin(list(messages), self._summands, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Open the sum, and give the inner strategy its mean."""
        round_, self._round = self._round, None
        if round_ is None or (result := _opened(round_, replies)) is None:
            return None
        return self._inner.aggregate_evaluate(server_round, [self._mean(round_, result)])

    def _join(self, grid: Grid) -> tuple[Server, Nodes]:
        if self._run is None:
            roster = records.for_run(self._roster, grid.run.run_id)
            self._run = Server(roster, self._key), Nodes(grid, roster, self._timeout)
        return self._run

    def _begin(self, messages: list[Message], summands: Summands, grid: Grid) -> list[Message]:
        """Take a sum as far as its requests for the uploads."""
        if not messages:
            return []
        distinct = {id(message.content): message for message in messages}.values()
        shown = {records.message_digest(m.metadata.message_type, m.content) for m in distinct}
        if len(shown) > 1:
            raise InputError(
                "the strategy sends its clients different models or configs, which could single "
                "one out; send them all the same"
            )
        server, nodes = self._join(grid)
        has_newcomer = nodes.choose(messages)
        sum_ = server.start(
            next(self._numbers),
            **summands.terms(),
            broadcast=msgspec.msgpack.encode(
                records.Task(shown.pop(), self._inner.weighted_by_key)
            ),
            absent=self._roster.clients.keys() - nodes.present,
            fresh_keys=has_newcomer,
        )
        try:
            while (requests := sum_.requests()) and not sum_.wants_values:
                nodes.deliver(nodes.send(nodes.messages(requests, with_content=False)), sum_)
        except SumFailedError as error:
            log.warning("secure-fed: %s", error)
            return []
        self._round = _Round(sum_, summands, nodes, messages[0])
        return nodes.messages(requests, with_content=True)

    def _mean(self, round_: _Round, result: Result[Arrays]) -> Message:
        """As if one client held all the examples."""
        metrics = round_.summands.mean_metrics(result)
        metrics[self._inner.weighted_by_key] = result.weight
        content = RecordDict({"metrics": metrics})
        if round_.summands.model:
            content[self._inner.arrayrecord_key] = round_.summands.mean_model(result)
        return Message(content, reply_to=round_.asked)


def _opened(round_: _Round, replies: Iterable[Message]) -> Result[Arrays] | None:
    sum_, nodes = round_.sum, round_.nodes
    try:
        nodes.deliver(replies, sum_)
        while requests := sum_.requests():
            nodes.deliver(
                nodes.send(nodes.messages(requests, with_content=sum_.wants_values)), sum_
            )
    except SumFailedError as error:
        log.warning("secure-fed: %s", error)
        return None
    result = sum_.result()
    log.info("secure-fed: the sum is of %s", ", ".join(result.clients))
    return result if result.weight > 0 else None
