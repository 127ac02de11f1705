"""Tell the operator how a run is going, and let Ctrl-C pause it between steps."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.progress import RoundRecord, StepRecord
from secure_fed.meter import REDRAW_SECONDS, has_status_line, say, show_status
from secure_fed.plan.scores import in_words
from secure_fed.plan.terms import Terms
from secure_fed.protocols.blame import LEFT_OUT, ON_TRIAL, SET_ASIDE
from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import Phase
from secure_fed.text import duration

if TYPE_CHECKING:
    from secure_fed.learning.trainer import TrainingJob

_TRAINING_SHARE = 0.8  # Training is taken to be this share of a round's time.
_WHY_LEFT_OUT = {
    LEFT_OUT: "for an earlier fault",
    ON_TRIAL: "as a test, to find which site spoils totals",
    SET_ASIDE: "through no fault of its own, when a peer's shares were dropped",
}

log = logging.getLogger("secure_fed")


class Display(Monitor):
    """Reports each event of a run, as a line on stderr or, with `as_log`, as a log record.

    `rows` is the number of rows that this process trains on in one epoch of a round.
    """

    def __init__(self, terms: Terms, rows: int = 0, *, as_log: bool = False) -> None:
        self._method, self._rounds, self._as_log = terms.method, terms.rounds, as_log
        self._ends_far_sooner = bool(terms.members) and not terms.private  # than its most rounds
        self._rows_a_round = max(1, rows * terms.training.epochs)
        self._round = self._first_round = self._rows_done = 0
        self._started = self._drawn = time.monotonic()
        self._heading = f"{terms.method} before round 1"
        self._at: dict[str, object] = {}  # Each log record carries the round and the step.

    def stage_started(self, round_: int, name: str) -> None:
        if not self._first_round:
            self._first_round, self._started = round_, time.monotonic()
        if round_ != self._round:
            self._round, self._rows_done = round_, 0
        self._heading = f"{self._method} round {round_}/{self._rounds}"
        self._at = {"round": round_, "step": name}
        if self._as_log:
            self._tell(logging.INFO, "step", f": {name}")
        self._draw()

    def trained(self, job: "TrainingJob", rows: int) -> None:
        if job.name == "train":
            self._rows_done += rows
            if time.monotonic() > self._drawn + REDRAW_SECONDS:
                self._draw()

    def waiting(self, sites: list[str], phase: Phase | None, seconds: float) -> None:
        text = f": waiting {duration(seconds)} for {', '.join(sites)}"
        text += f" in the {phase} phase of the {self._at.get('step', 'last')} sum" if phase else ""
        self._tell(logging.INFO, "waiting", text, sites=sites, phase=phase)

    def stage_finished(self, record: StepRecord) -> None:
        # A log has a record for each site. On a terminal, the line of a failure names the sites.
        the_sum, failure = f"the {record.name} sum", record.failure
        for fault in record.faults:
            if self._as_log or fault.what not in (failure or ""):
                what = f"in {the_sum}, {fault.what}"
                self._warn("fault", what, site=fault.site, evidence=fault.evidence)
        for each in record.dropouts if self._as_log or not failure else ():
            if each.reason == Code.WITHDRAWN:  # A withdrawal is logged once, when it comes.
                continue
            event = "dropout"
            what = f"dropped out of {the_sum} at its {each.phase} phase ({each.reason})"
            if why := _WHY_LEFT_OUT.get(each.reason):
                event, what = "left out", f"was left out of {the_sum} {why}"
            what += "" if failure else f"; the sum of {record.survivors} sites opened"
            self._warn(event, f"{each.site} {what}", site=each.site, phase=each.phase)
        if failure:
            self._warn("sum failed", f"{the_sum} failed: {failure}")

    def round_finished(self, record: RoundRecord) -> None:
        self._at, parts = {"round": record.round}, in_words(record.scores)
        if sign := record.notes.get("target_step_undone"):
            self._warn("target step undone", f"the target step was undone, since {sign}")
        if reason := record.notes.get("not_adapted_since"):
            self._warn("not adapted", f"the model was not adapted, since {reason}")
        elif record.notes.get("adapted"):
            parts.append("adapted to the target")
        if record.round < self._rounds and not has_status_line():
            parts.append(self._left(record.round))
        self._tell(
            logging.INFO, "round", "".join(f"  {part}" for part in parts if part), **record.scores
        )
        self._heading, self._at = f"{self._method} after round {record.round}", {}

    def _tell(self, level: int, event: str, text: str, **fields: object) -> None:
        if self._as_log:
            log.log(level, "%s%s", self._heading, text, extra={"event": event} | self._at | fields)
        else:
            say(self._heading + text)

    def _warn(self, event: str, text: str, **fields: object) -> None:
        self._tell(logging.WARNING, event, f": {text}", **fields)

    def _draw(self) -> None:
        done = self._round - 1 + _TRAINING_SHARE * min(1, self._rows_done / self._rows_a_round)
        share, step = done / self._rounds, f"{self._heading}: {self._at.get('step')}"
        show_status(f"{step:<34} [{'#' * round(20 * share):<20}] {share:4.0%} {self._left(done)}")
        self._drawn = time.monotonic()

    def _left(self, done: float) -> str:
        """Estimate the time left once `done` rounds are over, from the pace of this process."""
        if (timed := done - self._first_round + 1) <= 0 or self._ends_far_sooner:
            return ""
        return (
            f"{duration((time.monotonic() - self._started) / timed * (self._rounds - done))} left"
        )


@contextmanager
def pausing_on_interrupt(monitor: Monitor) -> Iterator[None]:
    """Make the first Ctrl-C wait for the step to end, so that no sum is interrupted."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def request_stop(*_: object) -> None:
        monitor.stop_requested = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        notice = "stopping after this step; press Ctrl-C again to stop now"
        # A thread writes this, because the interrupted code may itself be writing to stderr.
        threading.Thread(target=log.warning, args=(notice,)).start()

    signal.signal(signal.SIGINT, request_stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
