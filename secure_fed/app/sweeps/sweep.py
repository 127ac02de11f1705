"""Plan a sweep, run what is missing from its folder, and write up all that is there."""

import io
import math
import os
import shutil
import time
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from coordinator import metrics
from secure_fed.app.progress import console, duration
from secure_fed.app.sweeps import results
from secure_fed.app.sweeps.cells import Cell
from secure_fed.app.sweeps.cluster import run_cells
from secure_fed.errors import InputError, Problems
from secure_fed.simulation.simulation import Simulation
from secure_fed.storage import is_unused, locked, read_json, write_json
from secure_fed.study.checks import validate
from secure_fed.study.study import Study

FORMAT = 1
MAX_RUNS = 10_000


def sweep(
    study: Study,
    out: str | os.PathLike[str],
    *,
    epsilon: Iterable[float] = (1, 3, 8, math.inf),
    seeds: int = 3,
    methods: Iterable[str] | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Simulate the study at each ε and seed, for its method or `methods`, and for FedAvg.

    Returns the rows of `results.csv`. Runs that `out` already holds are kept, so calling it
    again resumes. Without a Dask `scheduler` it starts local processes, so a script must call
    it under `if __name__ == "__main__":`.
    """
    folder, budgets = Path(out), sorted(set(map(float, epsilon)))
    names = dict.fromkeys([*(methods or [study["method"]]), "fedavg"])
    if not 1 <= seeds * len(budgets) * len(names) <= MAX_RUNS or (
        workers is not None and workers < 1
    ):
        raise InputError(f"a sweep has 1 to {MAX_RUNS:,} runs; give some ε, seeds and workers")
    first = study["seed"]
    cells = [Cell(m, e, first + s) for m in names for e in budgets for s in range(seeds)]
    _check(study, [cell for cell in cells if cell.seed == first], folder, local=scheduler is None)
    with locked(folder):
        write_json(folder / "sweep.json", {"format": FORMAT})
        outcomes = {cell: _stored(study, cell, folder) or results.NOT_RUN for cell in cells}
        missing = [cell for cell in cells if outcomes[cell] == results.NOT_RUN]
        try:
            if missing:
                _run(study, missing, outcomes, folder, (scheduler, workers), progress=progress)
        finally:
            results.write_table(outcomes, folder)
            results.write_report(outcomes, folder)
    return results.rows_of(outcomes)


def _check(study: Study, cells: Sequence[Cell], folder: Path, *, local: bool) -> None:
    problems = Problems()
    if (folder / "sweep.json").is_file():
        read_json(folder / "sweep.json", FORMAT)
    elif not is_unused(folder):
        problems.add(f"{folder} already exists, and is no sweep; choose another --out")
    for cell in cells:
        with problems.gather():
            cell.study(study)
    problems.raise_any()
    if local:  # a file that every run would fail on; a cluster's files may not be here
        Simulation(Cell(cells[0].method, math.inf, 0).study(study)._settings, folder / "(none)")


def _stored(study: Study, cell: Cell, folder: Path) -> Mapping[str, Any] | None:
    path = folder / "runs" / cell.name / metrics.METRICS_FILE
    if not path.exists():
        return None
    stored = read_json(path, metrics.FORMAT)
    if validate(stored["study"]).agreed() != cell.study(study)._settings.agreed():
        raise InputError(f"{folder} already holds a sweep of other settings; choose another --out")
    return stored


def _run(
    study: Study,
    cells: Sequence[Cell],
    outcomes: dict[Cell, Mapping[str, Any] | str],
    folder: Path,
    where: tuple[str | None, int | None],
    *,
    progress: bool,
) -> None:
    started = time.monotonic()
    if progress:
        console.print(f"{len(cells)} runs to do; {len(outcomes) - len(cells)} are done already")
    with closing(run_cells(study, cells, *where)) as finished:
        for count, (cell, outcome) in enumerate(finished, 1):
            if isinstance(outcome, bytes):
                _unpack(outcome, folder / "runs" / cell.name)
            outcomes[cell] = _stored(study, cell, folder) or str(outcome)
            results.write_table(outcomes, folder)
            if progress:
                left = duration((time.monotonic() - started) / count * (len(cells) - count))
                state = "done" if isinstance(outcome, bytes) else f"failed: {outcome}"
                console.print(f"{count}/{len(cells)}  {cell.name} {state}  {left} left")


def _unpack(packed: bytes, run: Path) -> None:
    """A run's folder is there whole, or not at all."""
    partial = run.with_name(f".{run.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(partial)
    partial.rename(run)
