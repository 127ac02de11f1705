"""Draw a few of a party's own windows of signals, for `templates/windows.html`.

The picture is made where the windows lie, after the run, and is in no message and no metrics.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from secure_fed.data.read import stream
from secure_fed.data.rows import ArrayRows, Rows, is_labelled
from secure_fed.errors import InputError
from secure_fed.learning.loading import open_model
from secure_fed.learning.predictor import Predictor
from secure_fed.plan.plan import Plan
from secure_fed.reports import plots
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks import task_of

_WINDOWS, _ACROSS = 8, 4
_MOST_CHANNELS, _MOST_POINTS = 12, 500
_CANDIDATES = 200  # windows that are predicted, to choose from
_MOST_VALUES = 2**24  # are read from a file, to choose from


@dataclass(frozen=True)
class WindowsPicture:
    """A picture as a data URL, and how many channels it shows of those that a window has."""

    source: str
    shown: int
    channels: int


@plots.plotting()
def windows_of(model: Predictor, rows: ArrayRows, data: Data) -> WindowsPicture:
    """Draw some of these windows, of different predicted classes where the task has classes."""
    rows = rows.take(np.linspace(0, len(rows) - 1, min(len(rows), _CANDIDATES), dtype=int))
    predicted = model._predict_all(rows.x)
    has_classes, places = task_of(data).has_classes, np.arange(len(rows))
    if has_classes:  # each class's first window comes first, then each one's second, and so on
        calls = predicted.argmax(1)
        turns = np.tril(calls[:, None] == calls, -1).sum(1)
        places = np.lexsort((calls, turns))
    chosen = places[:_WINDOWS].tolist()
    shown, down = min(rows.x.shape[1], _MOST_CHANNELS), -(-len(chosen) // _ACROSS)
    figure = Figure((9.6, down * (1.4 + 0.14 * shown)), layout="constrained")
    names, labelled = plots.short(model.classes), is_labelled(rows.y)
    for number, row in enumerate(chosen, 1):
        axes = figure.add_subplot(down, _ACROSS, number)
        _draw(axes, rows.x[row, :shown])
        if has_classes:
            call = int(predicted[row].argmax())
            true = f"\ntrue: {names[int(rows.y[row])]}" if labelled[row] else ""
            title = f"{names[call]} ({predicted[row, call]:.0%}){true}"
            is_wrong = bool(labelled[row]) and int(rows.y[row]) != call
            axes.set_title(title, fontsize=9, color=plots.COLOURS[1] if is_wrong else "black")
        else:
            values = [f"{value:.3g}" for value in predicted[row].tolist()]
            axes.set_title(", ".join(values[:4]) + ", …" * (len(values) > 4), fontsize=9)
    figure.supxlabel("Step", fontsize=10)
    figure.supylabel("Channel", fontsize=10)
    return WindowsPicture(plots.embed(figure), shown, rows.x.shape[1])


def windows_from(model: Predictor, source: Path | str, data: Data) -> WindowsPicture | None:
    """Draw some windows of a party's own data, if it has signals and can still be read."""
    if data.kind != "signals":
        return None
    with suppress(InputError):
        pieces, values = [], 0
        for piece in stream(source, data, "optional", "test", warns=False):
            pieces.append(piece)
            if (values := values + piece.x.size) > _MOST_VALUES:
                break
        return windows_of(model, Rows.join(pieces), data)
    return None


def coordinators_windows(plan: Plan, folder: Path) -> WindowsPicture | None:
    """Draw the model in a run's folder on the target or, without one, on the evaluation set."""
    source = (plan.target and plan.target.source) or plan.evaluation.source
    if plan.data.kind != "signals" or not source:
        return None
    return windows_from(open_model(folder, plugins=plan.plugins.values()), source, plan.data)


def _draw(axes: Axes, window: NDArray[np.float32]) -> None:
    """Draw the channels one below another. A long window shows each span's least and greatest."""
    channels, steps = window.shape
    window = window - window.mean(1, keepdims=True)
    at = np.arange(steps)
    if steps > _MOST_POINTS:
        at = np.linspace(0, steps, _MOST_POINTS // 2, endpoint=False).astype(int)
        ends = [reduce.reduceat(window, at, axis=1) for reduce in (np.minimum, np.maximum)]
        window, at = np.stack(ends, axis=2).reshape(channels, -1), at.repeat(2)
    gap = max(2.0, 1.5 * float(abs(window).max(1).mean()))  # in scales
    axes.plot(at, np.arange(channels) - window.T / gap, color=plots.COLOURS[0], linewidth=0.6)
    axes.set_yticks(range(0, channels, 1 + (channels > 6)))
    low, high = axes.get_ylim()
    axes.set(xlim=(0, steps - 1), ylim=(max(high, channels - 0.4), min(low, -0.6)))
    axes.tick_params(labelsize=8)
