"""The plots of a run's report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from secure_fed.app.report.page import COLOURS, embed
from secure_fed.plan.scores import TITLES

Rounds = Sequence[Mapping[str, Any]]

_MOST_NAMED = 30  # more classes than this cannot be told apart on an axis


def canvas(width: float, height: float) -> tuple[Figure, Axes]:
    """In inches."""
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def short(names: Sequence[str]) -> list[str]:
    """Users' names, fit for an axis."""
    printable = ["".join(c if c.isprintable() else " " for c in name) for name in names]
    return [name if len(name) <= 18 else name[:17] + "…" for name in printable]


def by_round(series: Mapping[str, Rounds], key: str, width: float = 4.6) -> str:
    """`key` names a score."""
    figure, axes = canvas(width, 3.1)
    for name, rounds in series.items():
        values = [np.nan if entry.get(key) is None else entry[key] for entry in rounds]
        axes.plot([entry["round"] for entry in rounds], values, "o-", markersize=3, label=name)
    axes.set(xlabel="Round", ylabel=TITLES[key][0].upper() + TITLES[key][1:])
    if key in ("accuracy", "balanced_accuracy", "auc", "concordance"):
        low, high = axes.get_ylim()
        axes.set_ylim(max(0, low - 0.03), min(1.005, high + 0.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if key.endswith("accuracy"):
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="y", alpha=0.3)
    if len(series) > 1:
        axes.legend(loc="lower right")
    return embed(figure)


def confusion(matrix: Sequence[Sequence[int]], classes: Sequence[str]) -> str:
    counts = np.array(matrix)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    side = min(8.0, 2.7 + 0.19 * len(classes))
    figure, axes = canvas(side + 0.2, side)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.set(xlabel="Predicted class", ylabel="True class")
    if len(classes) <= _MOST_NAMED:
        names = short(classes)
        axes.set_xticks(range(len(names)), names, rotation=90 if max(map(len, names)) > 3 else 0)
        axes.set_yticks(range(len(names)), names)
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.55 else "black"
            size = 11 if len(names) <= 4 else 8
            text = str(counts[row, column])
            axes.text(column, row, text, ha="center", va="center", color=colour, size=size)
    return embed(figure)


def domain_gap(rounds: Rounds, classes: Sequence[str]) -> str:
    """The first and the last round that measured it."""
    figure, axes = canvas(7.5, 2.9)
    shown = [rounds[0], rounds[-1]] if len(rounds) > 1 else [rounds[0]]
    # Round 1 compares the features of an untrained network, which says nothing.
    if len(rounds) > 2 and rounds[0]["round"] == 1:
        shown[0] = rounds[1]
    places, width = np.arange(len(classes)), 0.8 / len(shown)
    for number, entry in enumerate(shown):
        offset = (number - (len(shown) - 1) / 2) * width
        colour = COLOURS[0] if entry is shown[-1] else "#b6bcc6"
        gaps = entry["notes"]["domain_gap"]
        axes.bar(places + offset, gaps, width, color=colour, label=f"Round {entry['round']}")
    if len(classes) <= _MOST_NAMED:
        names = short(classes)
        axes.set_xticks(places, names, rotation=90 if sum(map(len, names)) > 70 else 0)
    axes.set(xlabel="Class", ylabel="1 − mean cosine")
    figure.legend(loc="outside right upper")
    return embed(figure)
