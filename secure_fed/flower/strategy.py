"""The strategy wrapper. The strategy within it sees one answer a round: the clients' mean."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import msgspec
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid, strategy

from secure_fed.aggregation import Result, Roster, Server, SigningKey, Sum, SumFailedError
from secure_fed.errors import InputError
from secure_fed.flower import records
from secure_fed.flower.nodes import Nodes
from secure_fed.flower.records import ARRAY, METRIC
from secure_fed.flower.summands import Arrays, Summands
from secure_fed.protocols.messages import MAX_ATTEMPTS

_NEED_EACH_UPDATE = (
    strategy.Bulyan,
    strategy.FedMedian,
    strategy.FedTrimmedAvg,
    strategy.FedXgbBagging,
    strategy.FedXgbCyclic,
    strategy.MultiKrum,
    strategy.QFedAvg,
)
_CLIENT_SIDE_CLIPPING = strategy.DifferentialPrivacyClientSideFixedClipping
CLIPPED_CLIENTS = "clipped-clients"

log = logging.getLogger("flwr")


@dataclass
class _OpenRound:
    """A sum that waits for the uploads."""

    sum: Sum[Arrays]
    summands: Summands
    nodes: Nodes
    asked: Message
    repeat: Callable[[], Sum[Arrays]]  # starts another attempt at the same sum
    repeats: int  # how many more are allowed


class SecureAggregation(strategy.Strategy):
    """A strategy that gives another one only secure sums, for nodes that run a `SecureClientApp`.

    Args:
        inner: `FedAvg`, or a subclass that needs only the weighted mean, such as `FedAdam`.
        roster: The file that pins every party's key, as each node has it.
        key: The file with the server's own key.
        bound: The most that a value of the model may change at a client in one round. It may be
            given for each array. A client scales an array down if it changed by more.
        max_weight: The most examples that a client counts for.
        bits: 32, or 16 for half the upload. Both bounds must then be close to the real sizes.
        metrics: The metrics to average, each with the most that it can be, or a list such as
            `[1] * 10` for a list of ten. No other leaves a client, and without any there are no
            rounds of evaluation.
        timeout: Seconds to wait for nodes to connect, and for answers that need no training. In a
            repeated sum it is also the time to train, for a node that has not yet done so.
        repeats: If the roster needs every client, how often a sum is repeated after a node has
            crashed, restarted or lost its link. A node that had uploaded does not train again.

    Its methods take the arguments of Flower's `Strategy`. The two that configure a round raise
    `InputError` if `inner` samples too few nodes, or sends them different messages.

    A node keeps to the arrays, bounds and metrics of the first run with its roster. A round in
    which clients clipped is logged, and has their number as the metric `clipped-clients`. A round
    whose sum fails, or in which a client's update is not finite, is logged and changes nothing.

    Raises:
        InputError: An argument or a file is wrong, or `inner` needs each client's own update.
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
        metrics: Mapping[str, float | Sequence[float]] | None = None,
        timeout: float = 600,
        repeats: int = 3,
    ) -> None:
        if isinstance(inner, _CLIENT_SIDE_CLIPPING):
            raise InputError(
                f"{type(inner).__name__} goes around SecureAggregation; give it "
                "SecureAggregation(FedAvg(), ...) as its strategy"
            )
        if not isinstance(inner, strategy.FedAvg) or isinstance(inner, _NEED_EACH_UPDATE):
            raise InputError(
                f"{type(inner).__name__} needs each client's own answer, and a sum hides those; "
                "use FedAvg, or a strategy that works from its weighted mean"
            )
        self._inner, self._timeout, self._numbers = inner, timeout, count(1)
        self._roster, self._key = Roster.load(roster), SigningKey.load(key)
        if repeats not in range(MAX_ATTEMPTS):
            raise InputError(f"repeats is {repeats!r}; give a whole number below {MAX_ATTEMPTS}")
        self._repeats = repeats if self._roster.threshold == len(self._roster.clients) else 0
        self._summands = Summands({}, bound, bits, dict(metrics or {}), max_weight)
        self._run: tuple[Server, Nodes] | None = None
        self._round: _OpenRound | None = None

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
        configure = partial(self._inner.configure_train, server_round, arrays, config)
        messages = self._sample(configure, grid)
        if not messages:
            return []
        # The inner strategy may have changed the model, and the clients' changes are to that one.
        sent: Mapping[str, Array] = next(iter(messages[0].content.array_records.values()), {})
        model = {name: array.numpy() for name, array in sent.items()}
        return self._begin(messages, replace(self._summands, model=model), grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Open the sum, and give the inner strategy its mean."""
        round_, self._round = self._round, None
        if round_ is None or (result := _opened(round_, replies)) is None:
            return None, None
        round_.summands.warn_if_rounded_away(result, len(self._roster.clients))
        arrays, metrics = self._inner.aggregate_train(server_round, [self._mean(round_, result)])
        return arrays and round_.summands.in_own_types(arrays), _with_clipped(metrics, result)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Ask for masked metrics."""
        if not self._summands.metrics:
            return []
        configure = partial(self._inner.configure_evaluate, server_round, arrays, config)
        messages = self._sample(configure, grid)
        return self._begin(messages, self._summands, grid) if messages else []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Open the sum, and give the inner strategy its mean."""
        round_, self._round = self._round, None
        if round_ is None or (result := _opened(round_, replies)) is None:
            return None
        metrics = self._inner.aggregate_evaluate(server_round, [self._mean(round_, result)])
        return _with_clipped(metrics, result)

    def _join(self, grid: Grid) -> tuple[Server, Nodes]:
        if self._run is None:
            roster = records.for_run(self._roster, grid.run.run_id)
            self._run = Server(roster, self._key), Nodes(grid, roster, self._timeout)
        return self._run

    def _sample(self, configure: Callable[[Grid], Iterable[Message]], grid: Grid) -> list[Message]:
        """Return the inner strategy's messages, or raise `InputError` if they cannot be summed."""
        connected, needed = len(list(grid.get_node_ids())), self._roster.threshold
        messages = list(configure(grid))
        if 0 < len(messages) < needed <= connected:
            raise InputError(
                f"the strategy samples {len(messages)} nodes, and a sum needs {needed}; set "
                "fraction_train and fraction_evaluate to 1, or lower the roster's threshold"
            )
        if any(len(message.content.array_records) > 1 for message in messages):
            raise InputError("the strategy sends several array records; put all arrays in one")
        return messages

    def _begin(self, messages: list[Message], summands: Summands, grid: Grid) -> list[Message]:
        """Take a sum as far as its requests for the uploads."""
        distinct = {id(message.content): message for message in messages}.values()
        shown = {records.message_digest(m.metadata.message_type, m.content) for m in distinct}
        if len(shown) > 1:
            raise InputError(
                "the strategy sends its clients different models or configs, which could single "
                "one out; send them all the same"
            )
        server, nodes = self._join(grid)
        has_newcomer = nodes.choose(messages)
        task = records.FlowerTask(shown.pop(), self._inner.weighted_by_key, nodes.run_config)
        start = partial(
            server.start,
            next(self._numbers),
            **summands.terms(),
            broadcast=msgspec.msgpack.encode(task),
            absent=self._roster.clients.keys() - nodes.present,
        )
        round_ = _OpenRound(
            start(fresh_keys=has_newcomer), summands, nodes, messages[0], start, self._repeats
        )
        if (requests := _advance(round_, until_uploads=True)) is None:
            return []
        self._round = round_
        return nodes.messages(requests, with_content=True)

    def _mean(self, round_: _OpenRound, result: Result[Arrays]) -> Message:
        """Build the reply that one client would send if it held all the examples."""
        metrics = round_.summands.mean_metrics(result)
        metrics[self._inner.weighted_by_key] = result.weight
        content = RecordDict({"metrics": metrics})
        if round_.summands.model:
            content[self._inner.arrayrecord_key] = round_.summands.mean_model(result)
        return Message(content, reply_to=round_.asked)


def _advance(round_: _OpenRound, *, until_uploads: bool) -> Mapping[str, bytes] | None:
    """Carry the sum on until it opens or wants the uploads. Returns None if it has failed."""
    nodes = round_.nodes
    while True:
        sum_ = round_.sum
        try:
            while (requests := sum_.requests()) and not (until_uploads and sum_.wants_values):
                messages = nodes.messages(requests, with_content=sum_.wants_values)
                nodes.deliver(nodes.send(messages), sum_)
            return requests
        except SumFailedError as error:
            log.warning("secure-fed: %s", error)
        if nodes.has_refusal or not round_.repeats:  # it would refuse again, and count a failure
            return None
        log.info("secure-fed: repeating the sum")
        nodes.choose_again(round_.asked)
        round_.sum, round_.repeats = round_.repeat(), round_.repeats - 1


def _opened(round_: _OpenRound, replies: Iterable[Message]) -> Result[Arrays] | None:
    round_.nodes.deliver(replies, round_.sum)
    if _advance(round_, until_uploads=False) is None:
        return None
    result = round_.sum.result()
    log.info("secure-fed: the sum is of %s", ", ".join(result.clients))
    for name, nodes_without in result.withheld.items():
        outcome = "the round changes nothing" if name.startswith(ARRAY) else "it has no mean"
        # It is usual for a metric to belong to training alone, or to evaluation alone.
        is_usual = name.startswith(METRIC) and nodes_without == len(result.clients)
        text = "secure-fed: %d of %d nodes have no finite %s, so %s"
        level = logging.INFO if is_usual else logging.WARNING
        log.log(level, text, nodes_without, len(result.clients), name, outcome)
    if result.weight <= 0:
        log.warning("secure-fed: no node has any examples, so the round changes nothing")
        return None
    return None if any(name.startswith(ARRAY) for name in result.withheld) else result


def _with_clipped(metrics: MetricRecord | None, result: Result[Arrays]) -> MetricRecord | None:
    """Warn of the clients that clipped, and add their number to the round's metrics."""
    if not result.clipped:
        return metrics
    log.warning(
        "secure-fed: %d of %d nodes clipped, so this round's means are off; to raise bound, "
        "max_weight or a metric's bound, give `run` a new name in every party's roster.toml",
        result.clipped,
        len(result.clients),
    )
    return MetricRecord({**(metrics or {}), CLIPPED_CLIENTS: result.clipped})
