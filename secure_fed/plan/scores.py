"""The record of a model's scores, and their wording. `learning/scores.py` computes them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "auprc": "AUPRC",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "brier": "Brier score",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "concordance": "concordance",
    "dice": "Dice",
    "iou": "IoU",
}
SHARES = ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "ppv", "npv")
_UNEVEN = 3  # the largest class over the smallest, above which plain accuracy misleads


@dataclass(frozen=True)
class Scores:
    """A model's scores on labelled rows. One is None if the task or the rows cannot give it."""

    rows: int
    patients: int | None = None
    events: int | None = None  # rows with the event, or of the second of two classes
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    auc: float | None = None
    auprc: float | None = None
    threshold: float | None = None  # of the next four
    sensitivity: float | None = None
    specificity: float | None = None
    ppv: float | None = None
    npv: float | None = None
    brier: float | None = None
    rmse: float | None = None
    mae: float | None = None
    r2: float | None = None
    concordance: float | None = None
    dice: float | None = None
    iou: float | None = None
    intervals: dict[str, list[float]] = field(default_factory=dict)  # 95%, by the score's name
    confusion: list[list[int]] | None = None  # [true class][predicted class]
    calibration: list[list[float]] = field(default_factory=list)  # [predicted, observed, rows]
    roc: list[list[float]] = field(default_factory=list)  # [1 - specificity, sensitivity]
    thresholds: list[list[float]] = field(default_factory=list)  # [one, sensitivity, specificity]
    risk_groups: list[list[list[float]]] = field(default_factory=list)  # each, [time, survival]
    by_label: dict[str, "Scores"] = field(default_factory=dict)
    # The next three are set if small cells of held-out rows were merged. A hidden count is None.
    class_rows: list[int | None] | None = None
    partial_confusion: list[list[int | None]] | None = None
    withheld: str | None = None  # what is left out and why, in sentences

    @property
    def calibration_error(self) -> float | None:
        """The mean gap between what is predicted and what is observed."""
        gaps = [abs(predicted - observed) * rows for predicted, observed, rows in self.calibration]
        return sum(gaps) / sum(rows for *_, rows in self.calibration) if gaps else None

    @property
    def class_counts(self) -> list[int]:
        """The rows of each class, or nothing unless all of them are known."""
        counts = list(map(sum, self.confusion)) if self.confusion else self.class_rows or []
        return [] if None in counts else [count or 0 for count in counts]

    def as_metrics(self) -> dict[str, Any]:
        """Return the scores in the form that `metrics.json` has."""
        keys = asdict(self) | {"calibration_error": self.calibration_error}
        keys["by_label"] = {name: own.as_metrics() for name, own in self.by_label.items()}
        return {"scored_rows": keys.pop("rows")} | keys


def leading(headline: Sequence[str], class_counts: Sequence[int]) -> tuple[str, ...]:
    """Return a task's chief scores, led by balanced accuracy if the classes are uneven."""
    present = [count for count in class_counts if count]
    is_uneven = max(present, default=0) > _UNEVEN * min(present, default=0)
    return ("balanced_accuracy", *headline) if is_uneven else tuple(headline)


def figure(name: str, value: float) -> str:
    """Format a score's value for people to read."""
    if name in SHARES:
        return f"{value:.1%}"
    if name in ("rmse", "mae"):
        return f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}"
    return f"{value:.3f}"


def in_words(scores: Mapping[str, float]) -> list[str]:
    """Return a phrase such as `AUC 0.812` for each score."""
    return [f"{TITLES[name]} {figure(name, value)}" for name, value in scores.items()]


def interval_in_words(metrics: Mapping[str, Any], name: str) -> str:
    """Return a phrase such as `0.770 to 0.848`, or "" if the score has no interval."""
    return " to ".join(figure(name, end) for end in metrics.get("intervals", {}).get(name, ()))
