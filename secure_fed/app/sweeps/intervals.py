"""Write up a sweep of analyses: the width of each interval against ε."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator, NullFormatter

from secure_fed.analyses.widths import Interval, chapters_in, intervals_in
from secure_fed.app.sweeps.cells import OWN, SHARED
from secure_fed.app.sweeps.results import NOT_RUN, Outcomes, budget_name
from secure_fed.plan.results import Section, Table
from secure_fed.reports.document import Block, Picture
from secure_fed.reports.page import REPORT_FILE, write_page
from secure_fed.reports.plots import canvas, embed, plotting
from secure_fed.text import printable

COLUMNS = (
    *("method", "analysis", "term", "epsilon", "noise", "seed", "status", "estimate", "width"),
    *("epsilon_spent", "epsilon_if_all_collude", "delta", "seconds", "folder", "error"),
)
_MOST_LINES = 8  # in one plot
_WIDE = 10  # the ratio of widths from which the axis is logarithmic

_Row = dict[str, Any]
_Widths = Mapping[float, Sequence[float | None]]  # for each ε, one width for each run


def rows_of(outcomes: Outcomes) -> list[_Row]:
    """Return a row for each run and term. An analysis with no result has one, with the cause."""
    rows = []
    for cell, run in outcomes.items():
        row: _Row = dict.fromkeys(COLUMNS) | vars(cell)
        row["noise"] = None if cell.epsilon == math.inf else cell.noise
        if isinstance(run, str):
            status = "pending" if run == NOT_RUN else "failed"
            rows.append(row | {"status": status, "error": " ".join(run.splitlines())})
            continue
        spent = math.inf if run.epsilon is None else run.epsilon
        row |= {"status": "ok", "folder": f"runs/{cell.name}", "epsilon_spent": spent}
        row |= {"delta": run.delta, "seconds": run.seconds}
        row["epsilon_if_all_collude"] = run.epsilon_if_all_collude or spent
        for chapter in chapters_in(cell.method, run.results, run.problems):
            own = row | {"analysis": chapter.name, "error": "; ".join(chapter.problems) or None}
            found = intervals_in(chapter.results) or [Interval("", None, None)]
            rows += [own | each._asdict() for each in found]
    return rows


def _series(rows: Sequence[_Row]) -> Mapping[str, _Widths]:
    """Group one analysis's widths by term and kind of noise. A run without DP joins both kinds."""
    kinds = [kind for kind in (OWN, SHARED) if any(row["noise"] == kind for row in rows)] or [OWN]
    found = {(row["folder"], row["term"]): row["width"] for row in rows}
    runs = {row["folder"]: row for row in rows}.values()
    series: dict[str, dict[float, list[float | None]]] = {}
    for term in dict.fromkeys(row["term"] for row in rows if row["term"]):
        for kind in kinds:
            own = series[term + ", shared noise" * (kind == SHARED)] = {}
            for run in (run for run in runs if run["noise"] in (kind, None)):
                own.setdefault(run["epsilon"], []).append(found.get((run["folder"], term)))
    return series


def _plot(series: Mapping[str, _Widths], budgets: Sequence[float]) -> str:
    (figure, axes), handles = canvas(7.0, 3.4), []
    for widths in list(series.values())[:_MOST_LINES]:
        each = [list(filter(None, widths.get(epsilon, ()))) or [math.nan] for epsilon in budgets]
        handles += axes.plot([np.median(own) for own in each], "o-", markersize=4)
        low, high = [min(own) for own in each], [max(own) for own in each]
        axes.vlines(np.arange(len(budgets)), low, high, colors=handles[-1].get_color(), linewidth=1)
    axes.set_xticks(range(len(budgets)), [budget_name(epsilon) for epsilon in budgets])
    axes.set(xlabel="ε", ylabel="Width of the 95% interval", xlim=(-0.3, len(budgets) - 0.7))
    if axes.dataLim.ymax > _WIDE * axes.dataLim.ymin:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.1 * axes.dataLim.ymax)
    axes.grid(axis="y", alpha=0.3)
    names = [printable(name)[:44] for name in series]
    figure.legend(handles, names[: len(handles)], loc="outside right upper")
    return embed(figure)


def _written(widths: Sequence[float | None], exact: Sequence[float | None]) -> str:
    if not (given := list(filter(None, widths))):
        return "none" if widths else "–"
    middle = float(np.median(given))
    times = f" ({middle / exact[0]:.2f}×)" if exact and exact[0] and exact is not widths else ""
    return f"{middle:.3g}{times}" + f", in {len(given)} of {len(widths)} runs" * (None in widths)


def _analysis(name: str, rows: Sequence[_Row], budgets: Sequence[float]) -> Iterator[Block]:
    yield Section(name)
    series = _series(rows)
    if any(row["width"] for row in rows):
        caption = "The median width, and the range over the runs."
        caption += f" The first {_MOST_LINES} terms are shown." * (len(series) > _MOST_LINES)
        yield Picture(_plot(series, budgets), f"Widths against ε for {name}", caption)
        table = [
            [term, *(_written(own.get(e, ()), own.get(math.inf, ())) for e in budgets)]
            for term, own in series.items()
        ]
        yield Table(["Term", *(f"ε = {budget_name(epsilon)}" for epsilon in budgets)], table)
    problems = {row["epsilon"]: row["error"] for row in rows if row["error"]}
    yield from (
        f"At ε = {budget_name(e)}, a run gave no result: {why}." for e, why in problems.items()
    )


def write_report(outcomes: Outcomes, folder: Path) -> None:
    """Write the page, with a plot and a table for each analysis."""
    rows, budgets = rows_of(outcomes), sorted({cell.epsilon for cell in outcomes})
    document: list[Block] = []
    with plotting():
        for name in dict.fromkeys(row["analysis"] for row in rows if row["analysis"]):
            document += _analysis(name, [row for row in rows if row["analysis"] == name], budgets)
    runs = {(row["epsilon"], row["noise"], row["seed"]): row for row in rows}
    write_page(
        "sweep_intervals.html",
        folder / REPORT_FILE,
        document=document,
        runs=list(runs.values()),
        budget_name=budget_name,
    )
