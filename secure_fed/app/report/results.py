"""A method's own results: as files in the run's folder, and as parts of its report."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, LogLocator, NullFormatter, PercentFormatter

from secure_fed.app.predict import as_text
from secure_fed.app.report.page import COLOURS, embed
from secure_fed.plan.results import Curves, Forest, Headline, Listing, Result, Table
from secure_fed.storage import write_bytes

_MOST_LINES = 80  # of a forest plot
_LONGEST_NAME = 44
_WIDEST_RATIO = 1e4


def results_of(metrics: Mapping[str, Any]) -> Sequence[Result]:
    """As `metrics.json` has them."""
    return msgspec.convert(metrics.get("results", []), list[Result])


def headline_of(metrics: Mapping[str, Any]) -> Headline | None:
    """The figures that a method wants at the top of its report."""
    return next((part for part in results_of(metrics) if isinstance(part, Headline)), None)


def files_of(metrics: Mapping[str, Any]) -> dict[str, str]:
    """The text of each file that the method publishes, by its name."""
    files = {}
    for result in results_of(metrics):
        if isinstance(result, Table | Listing) and result.file:
            text = _as_csv(result) if isinstance(result, Table) else result.text
            files[Path(result.file).name] = text
    return files


def write_files(metrics: Mapping[str, Any], folder: Path) -> None:
    """Those that are not there yet."""
    for name, text in files_of(metrics).items():
        if not (folder / name).exists():
            write_bytes(folder / name, text.encode(errors="backslashreplace"))


def _as_csv(table: Table) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [as_text(cell) if isinstance(cell, str) else cell for cell in row]
        for row in (table.columns, *table.rows)
    )
    return text.getvalue()


def shown(metrics: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For the template `results.html`. Call it within `plotting`."""
    parts = []
    for result in results_of(metrics):
        image = None
        if isinstance(result, Forest):
            image = _forest(result)
        elif isinstance(result, Curves):
            image = _curves(result)
        if not (isinstance(result, Headline) or (isinstance(result, Table) and result.file)):
            parts.append({"kind": type(result).__name__, "it": result, "image": image})
    return parts


def _label(name: str) -> str:
    name = "".join(c if c.isprintable() else " " for c in name)
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _forest(forest: Forest) -> str:
    lines = forest.estimates[:_MOST_LINES]
    figure = Figure((7.5, 0.9 + 0.28 * len(lines)), layout="constrained")
    axes = figure.subplots()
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
        low, high = axes.get_xlim()
        if high / low < 4:
            axes.xaxis.set_major_locator(AutoLocator())
        else:
            subs = (1, 1.5, 2, 3, 5, 7) if high / low < 30 else (1, 3) if high / low < 1e4 else (1,)
            axes.xaxis.set_major_locator(LogLocator(subs=subs))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    if len(lines) < len(forest.estimates):
        axes.set_title(f"The first {len(lines)} of {len(forest.estimates)} terms", size=10)
    return embed(figure)


def _curves(plot: Curves) -> str:
    figure = Figure((7.0, 3.4), layout="constrained")
    axes, handles = figure.subplots(), []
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
