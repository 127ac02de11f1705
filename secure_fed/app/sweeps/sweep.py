"""Plan a sweep, run what is missing from its folder, and write up all that is there."""

import io
import logging
import math
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from secure_fed.app.sweeps import intervals, results
from secure_fed.app.sweeps.cells import NOISES, Cell, noises_of
from secure_fed.app.sweeps.digests import Digests, differing, digests_of
from secure_fed.app.sweeps.workers import run_here
from secure_fed.coordinator import metrics
from secure_fed.errors import InputError, Problems
from secure_fed.extras import require
from secure_fed.meter import say
from secure_fed.plan.analysis import Analysis
from secure_fed.plan.registry import BASELINE, BUILT_IN, find_method
from secure_fed.simulation.simulation import Simulation
from secure_fed.storage import is_unused, locked, read_json, write_json
from secure_fed.study.study import Study
from secure_fed.text import duration
from secure_fed.upgrade.sweeps import refuse_to_extend

FORMAT = 2
MAX_RUNS = 10_000
SWEEP_FILE = "sweep.json"

log = logging.getLogger("secure_fed")


def sweep(
    study: Study,
    out: str | os.PathLike[str],
    *,
    epsilon: Iterable[float] = (1, 3, 8, math.inf),
    seeds: int = 3,
    methods: Iterable[str] | None = None,
    noise: Iterable[str] | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Simulate a study at each ε and seed, to measure what privacy costs.

    Runs that `out` already holds are kept, so a second call resumes the sweep. Without a
    `scheduler` it starts local processes, so a script must call it under
    `if __name__ == "__main__":`.

    Args:
        study: The study to vary. A network is judged by its scores, and an analysis by the widths
            of its intervals.
        out: A new folder, or that of a sweep to resume. It gets `results.csv` and `report.html`.
        epsilon: The values of ε to try. `math.inf` means no differential privacy.
        seeds: The number of runs for each method and ε.
        methods: The methods to compare, by default the study's. Networks get FedAvg added.
        noise: "own", "shared" or both, by default the study's. A method that cannot share its
            noise runs with its own.
        scheduler: The address of a Dask scheduler to send the runs to.
        workers: The number of local processes, by default one for each core.
        progress: Whether to print a line on stderr as each run ends.

    Returns:
        The rows of `results.csv`. A run that failed raises nothing: its row has the `status`
        "failed", and its `error` says why. Analyses have a row for each run and term.

    Raises:
        InputError: An argument is wrong, or `out` holds a sweep of other settings or other data.
        SecureFedError: The Dask scheduler was lost, or a worker could not read the data.
    """
    if scheduler is not None:
        require("cluster", "a sweep on a Dask scheduler")
    folder, budgets = Path(out), sorted(set(map(float, epsilon)))
    names = _methods(list(methods or [study["method"]]), study)
    of_analyses = isinstance(find_method(names[0]), Analysis)
    rows_of = intervals.rows_of if of_analyses else results.rows_of
    kinds = sorted({noise} if isinstance(noise, str) else {*(noise or [study["privacy.noise"]])})
    if unknown := set(kinds) - set(NOISES):
        raise InputError(f"a sweep's noise is {min(unknown)!r:.60}; list own, shared, or the two")
    if not 1 <= seeds * len(budgets) * len(names) * len(kinds) <= MAX_RUNS or (
        workers is not None and workers < 1
    ):
        raise InputError(f"a sweep has 1 to {MAX_RUNS:,} runs; give some ε, seeds and workers")
    first = study["seed"]
    cells = [
        Cell(method, budget, first + seed, kind)
        for method in names
        for budget in budgets
        for kind in noises_of(method, budget, kinds)
        for seed in range(1 if of_analyses and budget == math.inf else seeds)
    ]
    _check(study, [cell for cell in cells if cell.seed == first], folder, local=scheduler is None)
    with locked(folder):
        outcomes = {cell: _stored(study, cell, folder) or results.NOT_RUN for cell in cells}
        missing = [cell for cell in cells if outcomes[cell] == results.NOT_RUN]
        digests = _digests(cells[0].study(study), scheduler, will_run=bool(missing))
        _pin_data(folder, digests)
        try:
            if missing:
                finished = run_cells(study, missing, digests, scheduler, workers)
                _collect(study, finished, outcomes, rows_of, folder, progress=progress)
        finally:
            results.write_table(rows_of(outcomes), folder)
            (intervals.write_report if of_analyses else results.write_report)(outcomes, folder)
    return rows_of(outcomes)


def _methods(names: list[str], study: Study) -> list[str]:
    """Return the methods to run: networks with their baseline, or analyses, but never both."""
    if study.compiled.members and names != [study["method"]]:
        raise InputError("the study's [[analyses]] name their own methods; leave out --methods")
    analyses = [name for name in names if isinstance(find_method(name), Analysis)]
    for name in (name for name in analyses if name not in BUILT_IN):
        raise InputError(
            f"a sweep compares scores or a built-in analysis's intervals, and {name} has none; "
            "run `secure-fed simulate` with --set privacy.epsilon=E for each ε"
        )
    if analyses and (networks := [name for name in names if name not in analyses]):
        raise InputError(
            f"{networks[0]} has scores and {analyses[0]} has intervals, which a sweep cannot "
            "compare; sweep each by itself"
        )
    return list(dict.fromkeys(analyses or [*names, BASELINE]))


def _check(study: Study, cells: Sequence[Cell], folder: Path, *, local: bool) -> None:
    refuse_to_extend(folder)
    problems = Problems()
    if (folder / SWEEP_FILE).is_file():
        _pinned(folder)
    elif any(folder.glob(f"runs/*-epsilon-*/{metrics.METRICS_FILE}")):
        problems.add(f"{folder / SWEEP_FILE} is missing; restore it, or choose another --out")
    elif not is_unused(folder):
        problems.add(f"{folder} already exists, and is no sweep; choose another --out")
    for cell in cells:
        with problems.gather():
            cell.study(study)
    problems.raise_any()
    if local:  # Find a bad data file before every run fails on it. A cluster has its own files.
        Simulation(Cell(cells[0].method, math.inf, 0).study(study), folder / "(none)")


def _digests(study: Study, scheduler: str | None, *, will_run: bool) -> Digests:
    if scheduler is None:
        return digests_of(study)
    if not will_run:  # A finished sweep opens without its cluster, if the files are here.
        with suppress(InputError):
            return digests_of(study)
    from secure_fed.app.sweeps.cluster import digests_on_cluster  # it imports Dask

    return digests_on_cluster(study, scheduler)


def run_cells(
    base: Study, cells: Sequence[Cell], digests: Digests, scheduler: str | None, workers: int | None
) -> Generator[tuple[Cell, bytes | str], None, None]:
    """Yield each cell's outcome as it arrives, from local processes or from a cluster."""
    if scheduler is None:
        return run_here(base, cells, digests, workers)
    from secure_fed.app.sweeps.cluster import run_on_cluster

    return run_on_cluster(base, cells, digests, scheduler)


def _pinned(folder: Path) -> Digests:
    """Return the digests of the data that the folder's runs were made from."""
    path = folder / SWEEP_FILE
    try:
        return msgspec.convert(read_json(path, FORMAT).get("data"), Digests)
    except msgspec.ValidationError:
        raise InputError(f"{path} is damaged; restore it, or choose another --out") from None


def _pin_data(folder: Path, digests: Digests) -> None:
    """Record the data's digests, and refuse to mix runs on this data with runs on other data."""
    unchecked = [key for key, digest in digests.items() if digest is None]
    if any(folder.glob("runs/[!.]*")):
        if changed := differing(pinned := _pinned(folder), digests):
            raise InputError(
                f"the data of {', '.join(changed)} has changed since the runs in {folder} were "
                "made; restore it, or choose another --out"
            )
        digests = {key: pinned[key] or digest for key, digest in digests.items()}
    if unchecked:
        log.warning(
            "the data of %s differs at each reading, so a change to it cannot be noticed",
            ", ".join(unchecked),
        )
    write_json(folder / SWEEP_FILE, {"format": FORMAT, "data": digests})


def _stored(study: Study, cell: Cell, folder: Path) -> metrics.RunMetrics | None:
    path = folder / "runs" / cell.name / metrics.METRICS_FILE
    if is_unused(path.parent):
        return None
    fix = f"delete {path.parent} to run it again"
    if not path.is_file():
        raise InputError(f"{path} is missing; restore it, or {fix}")
    try:
        stored = metrics.RunMetrics.read(path)
    except InputError as error:
        raise InputError(f"{error.problems[0]}, or {fix}") from None
    if stored.study != cell.study(study).compiled.used_keys:
        raise InputError(f"{folder} already holds a sweep of other settings; choose another --out")
    return stored


def _collect(
    study: Study,
    finished: Generator[tuple[Cell, bytes | str], None, None],
    outcomes: dict[Cell, metrics.RunMetrics | str],
    rows_of: Callable[[results.Outcomes], list[dict[str, Any]]],
    folder: Path,
    *,
    progress: bool,
) -> None:
    started = time.monotonic()
    cells = [cell for cell, outcome in outcomes.items() if outcome == results.NOT_RUN]
    if progress:
        say(f"{len(cells)} runs to do; {len(outcomes) - len(cells)} are done already")
    with closing(finished):
        for count, (cell, outcome) in enumerate(finished, 1):
            if isinstance(outcome, bytes):
                _unpack(outcome, folder / "runs" / cell.name)
            outcomes[cell] = _stored(study, cell, folder) or str(outcome)
            results.write_table(rows_of(outcomes), folder)
            if progress:
                left = duration((time.monotonic() - started) / count * (len(cells) - count))
                state = "done" if isinstance(outcome, bytes) else f"failed: {outcome}"
                say(f"{count}/{len(cells)}  {cell.name} {state}  {left} left")


def _unpack(packed: bytes, run: Path) -> None:
    """Unpack a run's folder atomically, so that it is either whole or absent."""
    partial = run.with_name(f".{run.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(partial)
    partial.rename(run)
