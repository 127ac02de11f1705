"""Serve a party's status in Prometheus's format. Each scrape reads the folder again."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from secure_fed.app.logs import log
from secure_fed.app.status.reading import dropout_counts, read_status
from secure_fed.app.status.record import State, Status
from secure_fed.errors import InputError
from secure_fed.transport.rpc.route import Address

_GAUGES = {
    "round": "The round that is under way, or was the last",
    "rounds": "The rounds in the study",
    "epsilon_spent": "The privacy loss so far",
    "epsilon_if_all_collude": "The privacy loss so far, if all other sites collude",
    "epsilon": "The privacy loss that the whole run may have",
    "seconds_left": "An estimate, from the rounds so far",
}
_COUNTERS = {
    "sums_opened": "Sums that opened",
    "sums_failed": "Sums that never opened",
    "attempts_repeated": "Attempts at a sum after its first",
}
_PARTIES = {
    "connected": "1 for each party that is connected",
    "awaited": "1 for each party that this one is waiting for",
    "withdrawn": "1 for each site that has withdrawn",
}


def _metrics(status: Status) -> Iterator[Metric]:
    about = ["party", "kind", "run", "study_digest", "method", "step"]
    info = GaugeMetricFamily("secure_fed_info", "The party, its run and its step", labels=about)
    info.add_metric([getattr(status, name) or "" for name in about], 1)
    states = GaugeMetricFamily("secure_fed_state", "1 for the party's state", labels=["state"])
    for state in get_args(State):
        states.add_metric([state], state == status.state)
    yield from (info, states)
    for kind, meanings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, meaning in meanings.items():
            if (value := getattr(status, name)) is not None:
                yield kind(f"secure_fed_{name}", meaning, value)
    for name, meaning in _PARTIES.items():
        parties = GaugeMetricFamily(f"secure_fed_{name}", meaning, labels=["party"])
        for party in getattr(status, name):
            parties.add_metric([party], 1)
        yield parties
    dropouts = CounterMetricFamily("secure_fed_dropouts", "Sums missed", labels=["site", "cause"])
    for labels, count in dropout_counts(status).items():
        dropouts.add_metric(labels, count)
    yield dropouts


class _Folder(Collector):
    def __init__(self, folder: Path, status: Status | None = None) -> None:
        self._folder, self._status = folder, status

    def collect(self) -> Iterator[Metric]:
        try:
            status = self._status or read_status(self._folder)
        except (InputError, OSError):  # A site has no run until it has approved the study.
            status = None
        meaning = "1 if the folder holds a run that can be read"
        yield GaugeMetricFamily("secure_fed_readable", meaning, status is not None)
        yield from _metrics(status) if status else ()


def _registry(collector: Collector) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(collector)
    return registry


def exposition(folder: Path, status: Status) -> str:
    """Return the text that a scrape would get for this status."""
    return generate_latest(_registry(_Folder(folder, status))).decode()


@contextmanager
def serving(folder: Path, address: Address) -> Iterator[None]:
    """Answer scrapes over HTTP, from a thread."""
    try:
        server, _ = start_http_server(address.port, address.host, _registry(_Folder(folder)))
    except OSError as error:
        raise InputError(
            f"cannot serve metrics on {address} ({error.strerror}); choose another --metrics"
        ) from None
    bound = Address(address.host, server.server_port)
    log.info("metrics: http://%s/metrics", bound, extra={"event": "metrics", "port": bound.port})
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
