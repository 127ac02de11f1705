"""Prepare a model's scores for `templates/scores.html` and for the terminal."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from secure_fed.coordinator.progress import RoundRecord
from secure_fed.plan.scores import TITLES, Scores, figure, in_words, interval_in_words, leading
from secure_fed.reports import plots
from secure_fed.reports.plots import COLOURS, embed
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks import task_named, task_of
from secure_fed.text import sentence

Points = Sequence[Sequence[float]]

_MEANINGS = {
    "accuracy": "The share of rows whose likeliest class is right",
    "balanced_accuracy": "The mean over the classes of the share of their rows that are right",
    "auc": "Area under the ROC curve: how often a positive row outranks a negative one",
    "auprc": "Area under the precision-recall curve; chance is the share of positive rows",
    "sensitivity": "The share of positive rows that are called positive",
    "specificity": "The share of negative rows that are called negative",
    "ppv": "Positive predictive value: the share of positive calls that are right",
    "npv": "Negative predictive value: the share of negative calls that are right",
    "brier": "The mean squared error of the probabilities",
    "rmse": "Root mean squared error, in the label's units",
    "mae": "Mean absolute error, in the label's units",
    "r2": "The share of the label's variance that the model explains",
    "concordance": "Harrell's C: how often, of two rows, the one with the earlier event has "
    "the higher risk",
    "dice": "Twice the overlap of the predicted and the true region, over the sum of their areas. "
    "It is the mean over an image's classes, without the background, and then over the images.",
    "iou": "Intersection over union: the overlap of the two regions, over the area that either "
    "covers. It is averaged in the same way.",
}


@plots.plotting()
def shown(
    found: Scores, data: Mapping[str, Any], rounds: Sequence[RoundRecord] = ()
) -> dict[str, Any]:
    """Return the tables and plots of some scores. `data` is the study's section of that name."""
    task, table, figures = task_of(Data.model_construct(**data)), _table(found), {}
    chief = leading(task.headline, found.class_counts)
    for name in chief if "accuracy" in chief else (*chief, "brier"):
        if sum(name in entry.scores for entry in rounds) > 1:
            figures[f"{sentence(TITLES[name])} by round"] = plots.by_round({"": rounds}, name)
    labels = dict(islice(found.by_label.items(), len(COLOURS))) or {"": found}
    which = f", of the first {len(labels)} labels" * (len(found.by_label) > len(labels))
    if curves := {name: own.roc for name, own in labels.items() if own.roc}:
        which_points = ": its points are exact, but the true curve bends between them"
        figures[f"ROC curve{which}{which_points * bool(found.withheld)}"] = _roc(curves)
    if bins := {name: own.calibration for name, own in labels.items() if own.calibration}:
        gap = found.calibration_error
        caption = f": off the diagonal by {gap:.3g} on average" if gap else which
        figures[f"Calibration{caption}"] = _calibration(bins, task.predicts_probabilities)
    if found.risk_groups:
        caption = "Kaplan–Meier curves: by thirds of predicted risk"
        caption += ", estimated from merged cells" * bool(found.withheld)
        figures[caption] = _risk_groups(found.risk_groups, data.get("time", "Time"))
    if found.confusion:
        caption = "Confusion matrix: by the likeliest class"
        figures[caption] = plots.confusion(found.confusion, data["classes"])
    elif found.partial_confusion:
        caption = "Confusion matrix: by the likeliest class; the grey cells were merged with others"
        figures[caption] = plots.confusion(
            found.partial_confusion, data["classes"], found.class_rows
        )
    # With uneven classes plain accuracy misleads, so a withheld balanced one is pointed out.
    expected = [name for name in chief if found.withheld and name not in task.headline]
    return {
        "found": found,
        "task": task,
        "data": data,
        "table": table,
        "tiles": [table[name] for name in chief if name in table],
        "missing": [
            TITLES[name] for name in (*expected, *task.expected_scores) if name not in table
        ],
        "by_label": {name: _table(own) for name, own in found.by_label.items()},
        "figures": figures,
    }


def _table(found: Scores) -> dict[str, dict[str, str]]:
    return {
        name: {
            "title": TITLES[name],
            "value": figure(name, value),
            "interval": interval_in_words(vars(found), name),
            "meaning": meaning,
        }
        for name, meaning in _MEANINGS.items()
        if (value := getattr(found, name)) is not None
    }


def _roc(curves: Mapping[str, Points]) -> str:
    canvas, axes = plots.canvas(3.4, 3.1)
    axes.plot([0, 1], [0, 1], ":", color="black", linewidth=1)
    lines = [axes.plot(*np.array(points).T)[0] for points in curves.values()]
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity")
    if any(curves):
        axes.legend(lines, plots.short(list(curves)), loc="lower right")
    return embed(canvas)


def _calibration(bins: Mapping[str, Points], of_rates: bool) -> str:
    canvas, axes = plots.canvas(3.4, 3.1)
    both = np.concatenate([np.array(own)[:, :2] for own in bins.values()])
    ends = [0 if of_rates else both.min(), both.max()]
    axes.plot(ends, ends, ":", color="black", linewidth=1)
    columns = (np.array(own).T for own in bins.values())
    marks = [axes.scatter(x, y, 10 + 200 * rows / rows.sum()) for x, y, rows in columns]
    what = "rate" if of_rates else "mean"
    axes.set(xlabel=f"Predicted {what}", ylabel=f"Observed {what}")
    if any(bins):
        axes.legend(marks, plots.short(list(bins)))
    return embed(canvas)


def _risk_groups(curves: Sequence[Points], time: str) -> str:
    canvas, axes = plots.canvas(4.6, 3.1)
    for name, curve in zip(("Low risk", "Middle", "High risk"), curves, strict=True):
        axes.step(*np.array(curve).T, where="post", label=name)
    axes.set(xlabel=plots.short([time])[0], ylabel="Free of the event", ylim=(0, 1.02))
    canvas.legend(loc="outside upper center", ncols=len(curves))
    return embed(canvas)


def summary(task: str | None, found: Scores, where: str) -> list[str]:
    """Return a task's chief scores as lines for a terminal. `where` names the scored rows."""
    chief, values = leading(task_named(task).headline, found.class_counts), vars(found)
    names = [name for name in chief if values[name] is not None]
    # Merged cells need no line of their own, unless they cost one of the chief scores.
    lacks = any(values[name] is None for name in task_named(task).headline)
    why = [found.withheld] if found.withheld and lacks and not found.class_rows else []
    if not names:
        return why or [f"No score can be given on {where}; see the report."] * bool(found.rows)
    words = in_words({name: values[name] for name in names})
    if "balanced_accuracy" not in names and found.balanced_accuracy:
        words[0] += f" (balanced {found.balanced_accuracy:.1%})"
    line = sentence(f"{', '.join(words)}, on {where} ({found.rows:,} {task_named(task).rows_are}).")
    ends = [f"{TITLES[n]} {text}" for n in names if (text := interval_in_words(values, n))]
    return [line, *([f"95% intervals: {', '.join(ends)}."] if ends else ()), *why]
