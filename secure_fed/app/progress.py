"""Progress on the terminal: a live bar, or one line a round where output is a file."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from secure_fed.app.meter import duration
from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.progress import RoundRecord, StepRecord
from secure_fed.learning.trainer import TrainingJob
from secure_fed.plan.scores import in_words
from secure_fed.plan.terms import Terms
from secure_fed.protocols.blame import LEFT_OUT, ON_TRIAL, SET_ASIDE

_TRAINING_SHARE = 0.8  # of a round's time, until a whole round has been timed
WHY_LEFT_OUT = {
    LEFT_OUT: "for an earlier fault",
    ON_TRIAL: "as a test, to find which site spoils totals",
    SET_ASIDE: "through no fault of its own, when a peer's shares were dropped",
}

log = logging.getLogger("secure_fed")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Display(Monitor):
    """`rows` is what this process trains on in one epoch of a round."""

    def __init__(self, terms: Terms, rows: int) -> None:
        self._method, self._rounds = terms.method, terms.rounds
        self._rows_a_round = max(1, rows * terms.training.epochs)
        self._round = self._first_round = self._rows_done = 0
        self._started = time.monotonic()
        self._bar = Progress(
            TextColumn("{task.description:<34}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=terms.rounds, left="")

    @contextmanager
    def shown(self) -> Iterator[None]:
        if self._bar.disable:
            yield
            return
        with self._bar:
            yield

    def stage_started(self, round_: int, name: str) -> None:
        if not self._first_round:
            self._first_round, self._started = round_, time.monotonic()
        if round_ != self._round:
            self._round, self._rows_done = round_, 0
        self._bar.update(self._task, description=f"{self._heading(round_)}: {name}")

    def trained(self, job: TrainingJob, rows: int) -> None:
        if job.name == "train":
            self._rows_done += rows
            done = self._round - 1 + _TRAINING_SHARE * min(1, self._rows_done / self._rows_a_round)
            self._bar.update(self._task, completed=done, left=self._left(done))

    def stage_finished(self, record: StepRecord) -> None:
        heading = self._heading(record.round)
        for fault in record.faults:
            if fault.what not in (record.failure or ""):
                console.print(f"{heading}: in the {record.name} sum, {fault.what}", style="red")
        if record.failure:
            console.print(f"{heading}: the {record.name} sum failed: {record.failure}", style="red")
            return
        for dropout in record.dropouts:
            what = f"dropped out of the {record.name} sum at its {dropout.phase} phase"
            if why := WHY_LEFT_OUT.get(dropout.reason):
                what = f"was left out of the {record.name} sum {why}"
            opened = f"the sum of {record.survivors} sites opened"
            console.print(f"{heading}: {dropout.site} {what}; {opened}", style="yellow")

    def round_finished(self, record: RoundRecord) -> None:
        parts = [self._heading(record.round), *in_words(record.scores)]
        if sign := record.notes.get("target_step_undone"):
            console.print(f"{parts[0]}: the target step was undone, since {sign}", style="yellow")
        if reason := record.notes.get("not_adapted_since"):
            console.print(f"{parts[0]}: the model was not adapted, since {reason}", style="yellow")
        elif record.notes.get("adapted"):
            parts.append("adapted to the target")
        left = self._left(record.round)
        self._bar.update(self._task, completed=record.round, left=left)
        if self._bar.disable and record.round < self._rounds:
            parts.append(left)
        console.print("  ".join(parts))

    def _heading(self, round_: int) -> str:
        return f"{self._method} round {round_}/{self._rounds}"

    def _left(self, done: float) -> str:
        pace = (time.monotonic() - self._started) / (done - self._first_round + 1)
        return f"{duration(pace * (self._rounds - done))} left"


@contextmanager
def pausing_on_interrupt(monitor: Monitor) -> Iterator[None]:
    """The first Ctrl-C waits for the step to end, so that no sum is interrupted."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def request_stop(*_: object) -> None:
        monitor.stop_requested = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        notice = "stopping after this step; press Ctrl-C again to stop now"
        # From a thread: the interrupted code may be in the middle of a write to the terminal.
        threading.Thread(target=log.warning, args=(notice,)).start()

    signal.signal(signal.SIGINT, request_stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
