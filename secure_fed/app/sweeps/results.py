"""A sweep's `results.csv` and `report.html`."""

import csv
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from secure_fed.app.predict import as_text
from secure_fed.app.report.page import embed, plotting, write_page
from secure_fed.app.report.run import REPORT_FILE
from secure_fed.app.sweeps.cells import Cell
from secure_fed.plan.registry import BASELINE, BUILT_IN, title_of
from secure_fed.protocols.backends import PROTECTED
from secure_fed.storage import replacing

Outcomes = Mapping[Cell, Mapping[str, Any] | str]  # a run's metrics, or why it has none

RESULTS_FILE = "results.csv"
COLUMNS = (
    *("method", "epsilon", "seed", "status", "accuracy", "auc", "scored_on"),
    *("epsilon_spent", "delta", "seconds", "folder", "error"),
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
            row |= {
                key: outcome[key] for key in ("accuracy", "auc", "scored_on", "delta", "seconds")
            }
            spent = math.inf if outcome["epsilon"] is None else outcome["epsilon"]
            row |= {"status": "ok", "epsilon_spent": spent, "folder": f"runs/{cell.name}"}
        rows.append(row)
    return rows


def write_table(outcomes: Outcomes, folder: Path) -> None:
    with (
        replacing(folder / RESULTS_FILE) as path,
        path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        for row in rows_of(outcomes):
            writer.writerow(row | {"error": as_text(row["error"] or "")})


def summarise(rows: list[dict[str, Any]], key: str) -> dict[str, dict[float, list[float]]]:
    """method -> ε -> the seeds' scores"""
    scores: dict[str, dict[float, list[float]]] = {}
    for row in rows:
        if row[key] is not None:
            scores.setdefault(row["method"], {}).setdefault(row["epsilon"], []).append(row[key])
    return scores


def curve(scores: Mapping[str, Mapping[float, list[float]]], label: str) -> Figure:
    figure = Figure((4.7, 3.4), layout="constrained")
    axes, budgets = figure.subplots(), sorted({e for by_e in scores.values() for e in by_e})
    for number, (method, by_budget) in enumerate(scores.items()):
        shift = 0.05 * (number - (len(scores) - 1) / 2)
        places = [budgets.index(epsilon) + shift for epsilon in sorted(by_budget)]
        seeds, colour = [by_budget[epsilon] for epsilon in sorted(by_budget)], _colour(method)
        style = "s--" if method == BASELINE else "o-"
        means = [np.mean(values) for values in seeds]
        axes.plot(places, means, style, color=colour, markersize=4, label=title_of(method))
        axes.vlines(places, list(map(min, seeds)), list(map(max, seeds)), colour, linewidth=1)
    axes.set_xticks(range(len(budgets)), [budget_name(epsilon) for epsilon in budgets])
    axes.set(xlabel="ε", ylabel=label)
    axes.margins(0.08, 0.25)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=min(3, len(scores)))
    return figure


def _colour(method: str) -> str:
    """A built-in method has the same in every sweep."""
    others = [name for name in dict.fromkeys([*BUILT_IN, method]) if name != BASELINE]
    return _GREY if method == BASELINE else _COLOURS[others.index(method) % len(_COLOURS)]


def budget_name(epsilon: float) -> str:
    return "∞ (no DP)" if epsilon == math.inf else f"{epsilon:g}"


def write_report(outcomes: Outcomes, folder: Path) -> None:
    rows = rows_of(outcomes)
    labelled = {"Accuracy": summarise(rows, "accuracy"), "AUC": summarise(rows, "auc")}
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
            (c.method, c.epsilon): run["privacy"] for c, run in finished.items() if run["privacy"]
        },
        sample=next(iter(finished.values()), None),
        names={cell.method: title_of(cell.method) for cell in outcomes},
        protected=PROTECTED,
        budget_name=budget_name,
    )
