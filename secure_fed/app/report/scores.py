"""The scores' part of a page: `templates/scores.html` shows what `shown` gives."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from secure_fed.app.report import plots, target
from secure_fed.app.report.page import COLOURS, embed
from secure_fed.plan.scores import TITLES, figure, in_words, interval_in_words, leading
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks import task_named, task_of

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
}


def shown(metrics: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    """`data` is the study's section. Call it while `plotting`."""
    task = task_of(Data.model_construct(**data))
    table = _table(metrics)
    by_label = {name: _table(own) for name, own in metrics.get("by_label", {}).items()}
    figures = {}
    rounds = metrics.get("rounds", ())
    chief = leading(task.headline, metrics.get("confusion"))
    for name in chief:
        if sum(entry.get(name) is not None for entry in rounds) > 1:
            title = TITLES[name]
            figures[f"{title[0].upper()}{title[1:]} by round"] = plots.by_round({"": rounds}, name)
    labels = dict(islice(metrics.get("by_label", {}).items(), len(COLOURS))) or {"": metrics}
    which = f", of the first {len(labels)} labels" * (len(by_label) > len(labels))
    if curves := {name: own["roc"] for name, own in labels.items() if own.get("roc")}:
        figures[f"ROC curve{which}"] = _roc(curves)
    if bins := {name: own["calibration"] for name, own in labels.items() if own.get("calibration")}:
        gap = metrics.get("calibration_error")
        caption = f": off the diagonal by {gap:.3g} on average" if gap else which
        figures[f"Calibration{caption}"] = _calibration(bins, task.predicts_probabilities)
    if metrics.get("risk_groups"):
        caption = "Kaplan–Meier curves: by thirds of predicted risk"
        figures[caption] = _risk_groups(metrics["risk_groups"], data.get("time", "Time"))
    if metrics.get("confusion"):
        caption = "Confusion matrix: by the likeliest class"
        figures[caption] = plots.confusion(metrics["confusion"], data["classes"])
    return {
        "task": task,
        "data": data,
        "table": table,
        "tiles": [table[name] for name in chief if name in table],
        "missing": [TITLES[name] for name in task.expected_scores if name not in table],
        "by_label": by_label,
        "figures": figures,
    }


def _table(metrics: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    return {
        name: {
            "title": TITLES[name],
            "value": figure(name, metrics[name]),
            "interval": interval_in_words(metrics, name),
            "meaning": meaning,
        }
        for name, meaning in _MEANINGS.items()
        if metrics.get(name) is not None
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


def summary(metrics: Mapping[str, Any], where: str) -> list[str]:
    """The chief scores, as lines for a terminal."""
    return [*_with_labels(metrics, where), *target.summary(metrics)]


def _with_labels(metrics: Mapping[str, Any], where: str) -> list[str]:
    task = task_named(metrics.get("task"))
    chief = leading(task.headline, metrics.get("confusion"))
    names = [name for name in chief if metrics.get(name) is not None]
    if not names:
        return [f"No score can be given on {where}; see the report."] * bool(metrics["scored_rows"])
    words = in_words({name: metrics[name] for name in names})
    if "balanced_accuracy" not in names and (balanced := metrics.get("balanced_accuracy")):
        words[0] += f" (balanced {balanced:.1%})"
    line = f"{', '.join(words)}, on {where} ({metrics['scored_rows']:,} rows)."
    ends = [f"{TITLES[n]} {text}" for n in names if (text := interval_in_words(metrics, n))]
    return [line[0].upper() + line[1:], *([f"95% intervals: {', '.join(ends)}."] if ends else [])]
