"""`simulate` runs a study on this machine, and writes its reports."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from secure_fed.app.callbacks import CallingBack, RoundFigures
from secure_fed.app.progress import Display, pausing_on_interrupt
from secure_fed.coordinator.metrics import FORMAT, METRICS_FILE, RunMetrics
from secure_fed.coordinator.monitor import Monitor
from secure_fed.errors import InputError
from secure_fed.learning.member_models import write_member_models
from secure_fed.meter import show_status, showing_meters
from secure_fed.plan.plan import Plan
from secure_fed.reports.card import CARD_FILE, write_card
from secure_fed.reports.notebook import as_html
from secure_fed.reports.page import REPORT_FILE
from secure_fed.reports.results import write_files
from secure_fed.reports.run import write_report
from secure_fed.simulation.simulation import Simulation, Tap
from secure_fed.storage import read_json
from secure_fed.study.study import Study

log = logging.getLogger("secure_fed")


@dataclass(frozen=True)
class Run:
    """A finished run, as `simulate` returns it.

    It can be passed wherever a run's folder is expected, such as to `load_model` or `evaluate`.
    In Jupyter it shows its scores, plots and tables.

    Args:
        path: The run's folder, which holds its model, its report and its logs.
        metrics: The contents of the run's `metrics.json`.
    """

    path: Path
    metrics: dict[str, Any] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        return as_html(RunMetrics.of(self.metrics, self.path / METRICS_FILE), self.path)


def simulate(
    study: Study,
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    progress: bool = True,
    on_round: Callable[[RoundFigures], object] | None = None,
) -> Run:
    """Run all the parties of a study in this process, through the real protocol.

    Args:
        study: The study to run. Each of its sites must name its data.
        out: The folder for the model, the report and the logs. It must be new or empty.
        resume: Whether to continue the run that was stopped in `out`.
        progress: Whether to show the run's progress on stderr.
        on_round: A function to call with each round's figures, once the round is saved. If it
            raises, the run stops there, and can be resumed.

    Returns:
        The finished run.

    Raises:
        InputError: The study's data or `out` cannot be used, or the run ended early or lacks a
            result. In the last two cases, its report and any model are still written.
        SecureFedError: The run cannot go on, for example because three rounds in a row failed.

    Examples:
        >>> import pathlib, tempfile
        >>> from secure_fed import Study, simulate
        >>> columns = {"age": {"range": [0, 100]}}
        >>> data = {"kind": "table", "label": "ill", "classes": ["no", "yes"], "columns": columns}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     table = pathlib.Path(folder, "patients.csv")
        ...     _ = table.write_text("age,ill\\n" + "30,no\\n70,yes\\n" * 20)
        ...     sites = {name: {"path": str(table), "rows": 40} for name in ("a", "b", "c")}
        ...     study = Study({"method": "fedavg", "rounds": 2, "data": data, "sites": sites})
        ...     run = simulate(study, f"{folder}/run", progress=False)
        >>> run.metrics["method"], len(run.metrics["rounds"])
        ('fedavg', 2)
    """
    if not isinstance(study, Study):
        raise InputError(
            f"simulate takes a Study, not a {type(study).__name__}; make one with "
            "secure_fed.draft(sites), Study(keys) or Study.load(path)"
        )
    return run_simulation(study, Path(out), resume=resume, progress=progress, on_round=on_round)


def run_simulation(
    study: Study,
    out: Path,
    *,
    resume: bool,
    progress: bool,
    tap: Tap | None = None,
    on_round: Callable[[RoundFigures], object] | None = None,
) -> Run:
    """Do what `simulate` does, and let `tap` watch the sites' updates and messages."""
    simulation, plan = Simulation(study, out, resume=resume), study.compiled.plan
    if not (backend := plan.backend()).protects:
        log.warning("the back end is %s: the coordinator sees every site's update", backend.name)
    monitor = Display(plan, simulation.training_rows) if progress else Monitor()
    monitor = CallingBack(monitor, on_round) if on_round else monitor
    with pausing_on_interrupt(monitor), showing_meters(progress):
        try:
            simulation.run(monitor, tap)
        finally:
            if progress:
                show_status("")
        return reported(plan, out)


def reported(plan: Plan, folder: Path) -> Run:
    """Write a finished run's tables and pages. Raises `InputError` if the run is incomplete."""
    metrics = RunMetrics.read(folder / METRICS_FILE)
    write_files(metrics.results, folder)
    write_member_models(plan, folder)
    if not (folder / REPORT_FILE).exists():
        write_report(plan, metrics, folder / REPORT_FILE)
    if not (folder / CARD_FILE).exists():
        write_card(plan, folder, metrics, metrics.problems)
    if metrics.problems:
        raise InputError(*metrics.problems)
    if metrics.not_learnt:
        log.warning("%s", metrics.not_learnt)
    return Run(folder, read_json(folder / METRICS_FILE, FORMAT))
