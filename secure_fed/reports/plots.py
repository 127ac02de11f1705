"""Draw plots in one style, and embed them in pages as data URLs."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray
from PIL import Image

from secure_fed.coordinator.progress import RoundRecord
from secure_fed.plan.scores import TITLES
from secure_fed.text import printable, sentence

_MOST_NAMED = 30  # More classes than this cannot be told apart on an axis.
COLOURS = ("#1f6fb2", "#d9730d", "#6b7280", "#2e8b57", "#8e44ad")

_STYLE: dict[Any, object] = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "legend.frameon": False,
    "text.parse_math": False,  # A class called $x$ is a name, not a formula.
    "svg.fonttype": "none",  # The browser's fonts cover more scripts than matplotlib's.
    "font.family": "sans-serif",
}


@contextmanager
def plotting() -> Iterator[None]:
    """Apply the pages' style to every figure that is drawn within this context."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def embed(figure: Figure) -> str:
    """Return the figure as an SVG data URL."""
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def embed_pixels(pixels: NDArray[np.uint8], height: int) -> str:
    """Return an image as a PNG data URL, enlarged to this height without smoothing."""
    buffer, size = io.BytesIO(), (round(height * pixels.shape[1] / pixels.shape[0]), height)
    Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST).save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def canvas(width: float, height: float) -> tuple[Figure, Axes]:
    """Return a figure of this size in inches, and its one set of axes."""
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def short(names: Sequence[str]) -> list[str]:
    """Shorten users' names so that they fit on an axis."""
    return [printable(name if len(name) <= 18 else name[:17] + "…") for name in names]


def by_round(series: Mapping[str, Sequence[RoundRecord]], key: str, width: float = 4.6) -> str:
    """Plot the score named `key` against the round, with a line for each series."""
    figure, axes = canvas(width, 3.1)
    for name, rounds in series.items():
        values = [entry.scores.get(key, np.nan) for entry in rounds]
        axes.plot([entry.round for entry in rounds], values, "o-", markersize=3, label=name)
    axes.set(xlabel="Round", ylabel=sentence(TITLES[key]))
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


def confusion(
    matrix: Sequence[Sequence[int | None]],
    classes: Sequence[str],
    class_rows: Sequence[int | None] | None = None,
) -> str:
    """Plot a confusion matrix. If it has hidden cells, `class_rows` gives each line's total."""
    counts = np.array(matrix, dtype=float)
    totals = np.array(class_rows, dtype=float) if class_rows else counts.sum(1)
    shares, counts = counts / totals[:, None].clip(min=1), np.nan_to_num(counts).astype(int)
    side = min(8.0, 2.7 + 0.19 * len(classes))
    figure, axes = canvas(side + 0.2, side)
    axes.set_facecolor("#d5d8dd")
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


def domain_gap(rounds: Sequence[RoundRecord], classes: Sequence[str]) -> str:
    """Plot each class's domain gap, in an early round and in the last that measured it."""
    figure, axes = canvas(7.5, 2.9)
    shown = [rounds[0], rounds[-1]] if len(rounds) > 1 else [rounds[0]]
    # Round 1 compares the features of an untrained network, which says nothing.
    if len(rounds) > 2 and rounds[0].round == 1:
        shown[0] = rounds[1]
    places, width = np.arange(len(classes)), 0.8 / len(shown)
    for number, entry in enumerate(shown):
        offset = (number - (len(shown) - 1) / 2) * width
        colour = COLOURS[0] if entry is shown[-1] else "#b6bcc6"
        gaps = entry.notes["domain_gap"]
        axes.bar(places + offset, gaps, width, color=colour, label=f"Round {entry.round}")
    if len(classes) <= _MOST_NAMED:
        names = short(classes)
        axes.set_xticks(places, names, rotation=90 if sum(map(len, names)) > 70 else 0)
    axes.set(xlabel="Class", ylabel="1 − mean cosine")
    figure.legend(loc="outside right upper")
    return embed(figure)
