"""Write a method's own results as files, and turn them into blocks of a report."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import AutoLocator, LogLocator, NullFormatter, PercentFormatter

from secure_fed.plan.results import (
    Chapter,
    Curves,
    EffectCurves,
    Forest,
    Headline,
    Result,
    Table,
    files_in,
)
from secure_fed.reports.document import Block, PagePart, Picture
from secure_fed.reports.plots import COLOURS, canvas, embed, plotting
from secure_fed.reports.spreadsheets import csv_safe
from secure_fed.storage import write_bytes
from secure_fed.text import printable

_MOST_LINES = 80  # A forest plot shows no more terms than this.
_LONGEST_NAME = 44
_WIDEST_RATIO = 1e4


def headline_of(results: Sequence[Result]) -> Headline | None:
    """Return the figures that a method wants at the top of its report, if it has any."""
    return next((part for part in results if isinstance(part, Headline)), None)


def write_files(results: Sequence[Result], folder: Path) -> None:
    """Write each table or listing that names a file, unless the folder has that file already."""
    for name, result in files_in(results).items():
        if not (folder / name).exists():
            text = _as_csv(result) if isinstance(result, Table) else result.text
            write_bytes(folder / name, text.encode(errors="backslashreplace"))


def _as_csv(table: Table) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [csv_safe(cell) if isinstance(cell, str) else cell for cell in row]
        for row in (table.columns, *table.rows)
    )
    return text.getvalue()


def as_document(results: Sequence[Result]) -> list[Block]:
    """Return the results that belong in the body of a report, with their plots drawn."""
    document: list[Block] = []
    for result in results:
        if isinstance(result, Chapter):
            figures = own.figures if (own := headline_of(result.results)) else ()
            blocks = as_document(result.results)
            document.append(PagePart(result.name, result.title, figures, result.problems, blocks))
        elif isinstance(result, Forest | Curves | EffectCurves):
            with plotting():
                image = _drawn(result)
            document.append(Picture(image, result.measure, result.caption))
        elif not (isinstance(result, Headline) or (isinstance(result, Table) and result.file)):
            document.append(result)
    return document


def _drawn(plot: Forest | Curves | EffectCurves) -> str:
    if isinstance(plot, Forest):
        return _forest(plot)
    return _curves(plot) if isinstance(plot, Curves) else _effect_curves(plot)


def _mark_ratios(axis: Axis) -> None:
    """Put plain numbers on a logarithmic axis."""
    low, high = axis.get_view_interval()
    if high / low < 4:
        axis.set_major_locator(AutoLocator())
    else:
        subs = (1, 1.5, 2, 3, 5, 7) if high / low < 30 else (1, 3) if high / low < 1e4 else (1,)
        axis.set_major_locator(LogLocator(subs=subs))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _effect_curves(plot: EffectCurves) -> str:
    (figure, axes), handles = canvas(7.0, 3.4), []
    axes.axhline(float(plot.ratios), color="black", linestyle=":", linewidth=1)
    for line in plot.lines:
        points = np.array([line.values, line.low, line.high])
        values, *band = points.clip(1 / _WIDEST_RATIO, _WIDEST_RATIO) if plot.ratios else points
        handles += axes.plot(plot.at, values)
        axes.fill_between(plot.at, *band, color=handles[-1].get_color(), alpha=0.12, lw=0)
    axes.set(xlabel=_label(plot.variable), ylabel=plot.measure)
    axes.margins(x=0)
    if plot.ratios:
        axes.set_yscale("log")
        _mark_ratios(axes.yaxis)
    if len(handles) > 1:
        figure.legend(handles, [_label(e.name) for e in plot.lines], loc="outside right upper")
    return embed(figure)


def _label(name: str) -> str:
    name, half = printable(name), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _forest(forest: Forest) -> str:
    lines = forest.estimates[:_MOST_LINES]
    figure, axes = canvas(7.5, 0.9 + 0.28 * len(lines))
    axes.axvline(float(forest.ratios), color="black", linestyle=":", linewidth=1)
    for place, line in enumerate(lines):
        has_interval = line.low is not None and line.high is not None
        points = np.array([line.value, line.low, line.high] if has_interval else [line.value])
        points = points.clip(1 / _WIDEST_RATIO, _WIDEST_RATIO) if forest.ratios else points
        axes.plot(points[1:], [place] * len(points[1:]), color=COLOURS[0])
        fill = COLOURS[0] if has_interval else "white"
        axes.plot(points[0], place, "s", color=COLOURS[0], markerfacecolor=fill, markersize=5)
    axes.set_yticks(range(len(lines)), [_label(line.name) for line in lines])
    axes.set(xlabel=forest.measure, ylim=(len(lines) - 0.4, -0.6))
    if forest.ratios:
        axes.set_xscale("log")
        _mark_ratios(axes.xaxis)
    if len(lines) < len(forest.estimates):
        axes.set_title(f"The first {len(lines)} of {len(forest.estimates)} terms", size=10)
    return embed(figure)


def _curves(plot: Curves) -> str:
    (figure, axes), handles = canvas(7.0, 3.4), []
    for number, curve in enumerate(plot.curves):
        style = ("-", "--", ":", "-.")[number // len(COLOURS) % 4]
        steps = "default" if plot.joined else "steps-post"
        handles += axes.plot(curve.times, curve.values, style, drawstyle=steps)
        if curve.low:
            band = curve.times, curve.low, curve.high
            step: Literal["post"] | None = None if plot.joined else "post"
            axes.fill_between(*band, step=step, color=handles[-1].get_color(), alpha=0.12, lw=0)
    if plot.ticks:
        axes.set_xticks(plot.ticks)
    axes.set(xlabel=_label(plot.time), ylabel=plot.measure, ylim=(0, 1.02))
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if len(handles) > 1:
        figure.legend(handles, [_label(c.name) for c in plot.curves], loc="outside right upper")
    return embed(figure)
