"""`simulate`: run a study on this machine, and report on it."""

import logging
import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from secure_fed.app.progress import Display, pausing_on_interrupt
from secure_fed.app.report.card import CARD_FILE, write_card
from secure_fed.app.report.results import write_files
from secure_fed.app.report.run import REPORT_FILE, write_report
from secure_fed.coordinator import metrics
from secure_fed.coordinator.monitor import Monitor
from secure_fed.errors import InputError
from secure_fed.plan.plan import Plan
from secure_fed.simulation.simulation import Simulation, Tap
from secure_fed.storage import read_json
from secure_fed.study.study import Study

log = logging.getLogger("secure_fed")


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the contents of its `metrics.json`. It works as a path."""

    path: Path
    metrics: dict[str, Any] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)


def simulate(
    study: Study, out: str | os.PathLike[str], *, resume: bool = False, progress: bool = True
) -> Run:
    """Run all parties of a study in this process, and leave the results in the folder `out`.

    The folder must be new or empty, unless `resume` continues the run that was stopped in it.
    """
    return run_simulation(study, Path(out), resume=resume, progress=progress)


def run_simulation(
    study: Study, out: Path, *, resume: bool, progress: bool, tap: Tap | None = None
) -> Run:
    simulation = Simulation(study, out, resume=resume)
    if not (backend := study.compiled.plan.backend()).protects:
        log.warning("the back end is %s: the coordinator sees every site's update", backend.name)
    display = Display(study.compiled.plan, simulation.training_rows) if progress else None
    monitor = display or Monitor()
    with pausing_on_interrupt(monitor), display.shown() if display else nullcontext():
        simulation.run(monitor, tap)
        return reported(study.compiled.plan, out)


def reported(plan: Plan, folder: Path) -> Run:
    """The finished run, with its files written. Raises `InputError` if it has no result."""
    run = Run(folder, read_json(folder / metrics.METRICS_FILE, metrics.FORMAT))
    write_files(run.metrics, folder)
    if not (folder / REPORT_FILE).exists():
        write_report(run.metrics, folder / REPORT_FILE)
    if not (folder / CARD_FILE).exists():
        write_card(plan, folder, run.metrics, run.metrics["problems"])
    if problems := run.metrics["problems"]:
        raise InputError(*problems)
    if sign := run.metrics["not_learnt"]:
        log.warning("%s", sign)
    return run
