"""Write a sweep's `results.csv` and `report.html`."""

import csv
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from secure_fed.app.sweeps.cells import OWN, SHARED, Cell
from secure_fed.coordinator.metrics import RunMetrics
from secure_fed.plan.registry import BASELINE, BUILT_IN, title_of
from secure_fed.plan.scores import TITLES
from secure_fed.protocols.backends import PROTECTED
from secure_fed.reports.page import REPORT_FILE, write_page
from secure_fed.reports.plots import canvas, embed, plotting
from secure_fed.reports.spreadsheets import csv_safe
from secure_fed.storage import replacing
from secure_fed.tasks import TASKS
from secure_fed.text import sentence

Outcomes = Mapping[Cell, RunMetrics | str]  # A string says why a run has no metrics.

RESULTS_FILE = "results.csv"
_SCORES = tuple(dict.fromkeys(name for task in TASKS.values() for name in task.headline))
COLUMNS = (
    *("method", "epsilon", "noise", "seed", "status", *_SCORES, "scored_on"),
    *("epsilon_spent", "epsilon_if_all_collude", "delta", "seconds", "folder", "error"),
)
NOT_RUN = "not run yet"

_GREY, _COLOURS = "#6b7280", ("#1f6fb2", "#2e8b57", "#d9730d", "#8e44ad", "#c0392b", "#17a2b8")


def rows_of(outcomes: Outcomes) -> list[dict[str, Any]]:
    rows = []
    for cell, outcome in outcomes.items():
        row: dict[str, Any] = dict.fromkeys(COLUMNS) | vars(cell)
        if isinstance(outcome, str):
            status = "pending" if outcome == NOT_RUN else "failed"
            row |= {"status": status, "error": " ".join(outcome.splitlines())}
        else:
            row |= {key: getattr(outcome.scores, key) for key in _SCORES}
            row |= {key: getattr(outcome, key) for key in ("scored_on", "delta", "seconds")}
            spent = math.inf if outcome.epsilon is None else outcome.epsilon
            row |= {"status": "ok", "epsilon_spent": spent, "folder": f"runs/{cell.name}"}
            row["epsilon_if_all_collude"] = outcome.epsilon_if_all_collude or spent
        if cell.epsilon == math.inf:
            row["noise"] = None
        rows.append(row)
    return rows


def write_table(rows: Sequence[Mapping[str, Any]], folder: Path) -> None:
    with (
        replacing(folder / RESULTS_FILE) as path,
        path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({k: csv_safe(v) if isinstance(v, str) else v for k, v in row.items()})


class Series(NamedTuple):
    """A method with one kind of noise, which is one line in the sweep's plots."""

    method: str
    noise: str = OWN

    @property
    def label(self) -> str:
        """The name of the series in a legend or a table."""
        return title_of(self.method) + (", shared noise" if self.noise == SHARED else "")


def summarise(rows: list[dict[str, Any]], key: str) -> dict[Series, dict[float, list[float]]]:
    """Group one score by series and by ε. A run without DP joins every series of its method."""
    scores: dict[Series, dict[float, list[float]]] = {}
    for row in (row for row in rows if row[key] is not None):
        ended = [] if row["noise"] else [each for each in scores if each.method == row["method"]]
        for series in ended or [Series(row["method"], row["noise"] or OWN)]:
            scores.setdefault(series, {}).setdefault(row["epsilon"], []).append(row[key])
    return scores


def curve(scores: Mapping[Series, Mapping[float, list[float]]], label: str) -> Figure:
    figure, axes = canvas(4.7, 3.4)
    budgets = sorted({e for by_e in scores.values() for e in by_e})
    for number, (series, by_budget) in enumerate(scores.items()):
        method = series.method
        shift = 0.05 * (number - (len(scores) - 1) / 2)
        places = [budgets.index(epsilon) + shift for epsilon in sorted(by_budget)]
        seeds, colour = [by_budget[epsilon] for epsilon in sorted(by_budget)], _colour(method)
        style = "s--" if method == BASELINE else "^:" if series.noise == SHARED else "o-"
        means = [np.mean(values) for values in seeds]
        axes.plot(places, means, style, color=colour, markersize=4, label=series.label)
        axes.vlines(places, list(map(min, seeds)), list(map(max, seeds)), colour, linewidth=1)
    axes.set_xticks(range(len(budgets)), [budget_name(epsilon) for epsilon in budgets])
    axes.set(xlabel="ε", ylabel=label)
    axes.margins(0.08, 0.25)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3 if len(scores) == 3 else 2)
    return figure


def _colour(method: str) -> str:
    """Return a method's colour. A built-in method has the same colour in every sweep."""
    others = [name for name in dict.fromkeys([*BUILT_IN, method]) if name != BASELINE]
    return _GREY if method == BASELINE else _COLOURS[others.index(method) % len(_COLOURS)]


def budget_name(epsilon: float) -> str:
    return "∞ (no DP)" if epsilon == math.inf else f"{epsilon:g}"


def write_report(outcomes: Outcomes, folder: Path) -> None:
    rows = rows_of(outcomes)
    labelled = {sentence(TITLES[k]): summarise(rows, k) for k in _SCORES}
    measures = {label: scores for label, scores in labelled.items() if scores}
    with plotting():
        figures = {label: embed(curve(scores, label)) for label, scores in measures.items()}
    finished = {cell: run for cell, run in outcomes.items() if not isinstance(run, str)}
    write_page(
        "sweep.html",
        folder / REPORT_FILE,
        rows=rows,
        figures=figures,
        measures=measures,
        budgets=sorted({cell.epsilon for cell in outcomes}),
        # The seeds of one method and ε share a plan.
        plans={
            (Series(cell.method, cell.noise), cell.epsilon): run.privacy
            for cell, run in finished.items()
            if run.privacy
        },
        sample=next(iter(finished.values()), None),
        series=Series,
        protected=PROTECTED,
        budget_name=budget_name,
    )
