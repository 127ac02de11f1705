"""Scores of classes: from rows with their probabilities, or from counts of rows in bins."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.arrays import Kind, library_of
from secure_fed.plan.scores import Scores
from secure_fed.scores import ROUND_RISKS
from secure_fed.scores.derivatives import Floats, Smooth, stack
from secure_fed.scores.sample import Sample, ScoreSheet, within_unit

_POINTS_OF_A_CURVE = 100
_CALIBRATION_BINS = 10


def one_hot(labels: Kind, classes: int) -> Kind:
    """Return one-hot rows. It never raises, so no label can stop a site."""
    marks: Kind = labels[..., None] == library_of(labels).arange(classes, device=labels.device)
    return marks


@dataclass(frozen=True)
class Ranking:
    """The counts of rows with and without the outcome at each predicted `risk`, in order.

    With `cuts`, the risks are the middles of the bins between those.
    """

    risk: Floats
    negative: Smooth
    positive: Smooth
    cuts: Sequence[float] | None = None

    @classmethod
    def of_rows(cls, risk: Floats, y: NDArray[Any], weights: Smooth) -> "Ranking":
        """Rank rows whose `y` is 0 or 1. A row whose `y` is NaN is left out."""
        distinct, places = np.unique(risk, return_inverse=True)
        negative, positive = ((weights * (y == c)).binned(places, len(distinct)) for c in (0, 1))
        return cls(distinct, negative, positive)

    @classmethod
    def of_bins(cls, histogram: Smooth, cuts: Sequence[float]) -> "Ranking":
        """Rank a histogram of shape (2, bins). An outer bin's risk is set near its inner end."""
        edges = np.array([0.0, *cuts, 1.0])
        middles = (edges[:-1] + edges[1:]) / 2
        middles[0] = max(middles[0], cuts[0] / (2 - cuts[0]))
        middles[-1] = min(middles[-1], 2 * cuts[-1] / (1 + cuts[-1]))
        return cls(middles, histogram[0], histogram[1], cuts)

    def auc(self) -> Smooth:
        """Return the chance that a positive row outranks a negative one. A tie counts half."""
        below = self.negative.cumsum() - self.negative / 2
        return self.positive @ below / (self.positive.sum() * self.negative.sum())

    def auprc(self) -> Smooth:
        """Return the average precision. A bin's rows take the precision at its middle."""
        positive, both = self.positive[::-1], (self.positive + self.negative)[::-1]
        found, called = positive.cumsum(), both.cumsum()
        if self.cuts is not None:
            found, called = found - (positive - 1) / 2, called - (both - 1) / 2
        return positive @ (found / called.clip(0.5)).clip(0, 1) / positive.sum()

    def brier(self) -> Smooth:
        """Return the mean squared gap between the risk and the outcome."""
        gaps = self.negative @ self.risk**2 + self.positive @ (1 - self.risk) ** 2
        return gaps / (self.positive + self.negative).sum()

    def confusion(self, threshold: float) -> Smooth:
        """Return counts as [true][called], where a risk from `threshold` up is positive."""
        called = self.risk >= threshold
        return stack([self.negative, self.positive]) @ np.stack([~called, called], 1)

    def has_cut(self, threshold: float) -> bool:
        """Return whether it is known which rows reach this risk."""
        return self.cuts is None or threshold in self.cuts


def add_ranking(sheet: ScoreSheet, ranking: Ranking, threshold: float) -> None:
    """Add the scores of two classes other than accuracy, such as the AUC and the Brier score."""
    sample, (negatives, positives) = sheet.sample, (ranking.negative.sum(), ranking.positive.sum())
    sheet.keys["events"] = max(0, round(float(positives)))
    if ranking.has_cut(threshold):
        add_calls(sheet, ranking.confusion(threshold), threshold)
    if sample.is_clear(negatives + positives):  # DP's wide bins bias it, so it has no interval
        sheet.add("brier", ranking.brier(), interval=not sample.noise)
    sheet.keys["calibration"] = calibration(sample, ranking)
    if float(negatives) <= 0 or float(positives) <= 0:
        return
    is_clear = sample.is_clear(negatives) and sample.is_clear(positives)
    sheet.add("auc", ranking.auc(), interval=is_clear)
    if sample.noise and "auc" in sheet.intervals:  # the pairs in one bin may all be in order
        tied = ranking.positive.clip(0) @ ranking.negative.clip(0)
        gain = float(tied / (2 * positives * negatives))
        sheet.intervals["auc"][1] = within_unit(sheet.intervals["auc"][1] + gain)
    if is_clear:
        sheet.add("auprc", ranking.auprc(), interval=not sample.noise)
        sheet.keys |= {"roc": _roc(ranking), "thresholds": _by_threshold(ranking)}


def add_calls(sheet: ScoreSheet, confusion: Smooth, threshold: float) -> None:
    """Add sensitivity, specificity, PPV and NPV, from the confusion matrix at a threshold."""
    sheet.keys["threshold"] = threshold
    for name, label in (("specificity", 0), ("sensitivity", 1)):
        sheet.add_share(name, confusion[label, label], confusion[label].sum())
    for name, label in (("npv", 0), ("ppv", 1)):
        sheet.add_share(name, confusion[label, label], confusion[:, label].sum())


def add_confusion(sheet: ScoreSheet, confusion: Smooth) -> None:
    """Add the accuracies. Negative noised counts are kept, so that the noise cancels."""
    rows, totals = confusion.sum(), confusion.sum(1)
    sheet.add("accuracy", confusion.diagonal().sum() / rows, interval=False)
    sheet.add_share("accuracy", confusion.diagonal().sum(), rows)
    is_there = totals.value > 0
    recalls = (confusion.diagonal()[is_there] / totals[is_there]).clip(0, 1)
    sheet.add("balanced_accuracy", recalls.mean(), interval=not sheet.sample.noise)
    sheet.keys["confusion"] = confusion.value.round().astype(int).clip(min=0).tolist()


def add_labels(sheet: ScoreSheet, rankings: dict[str, Ranking], threshold: float) -> None:
    """Add each label's own scores, and their means over the labels that have them."""
    sample, by_label = sheet.sample, {}
    for name, ranking in rankings.items():
        add_ranking(own := ScoreSheet(sample), ranking, threshold)
        rows = max(0, round(float((ranking.negative + ranking.positive).sum())))
        sheet.by_label[name], by_label[name] = own, Scores(rows, **own.keys)
    for name in ("auc", "auprc", "brier"):
        known = [label for label, scores in by_label.items() if getattr(scores, name) is not None]
        if known:
            each = stack([getattr(rankings[label], name)().clip(0, 1) for label in known])
            # Counts do not show which labels one row has.
            sheet.add(name, each.mean(), interval=not sample.is_counts)
    sheet.keys["by_label"] = by_label


def calibration(sample: Sample, ranking: Ranking) -> list[list[float]]:
    """Return the calibration curve by deciles or, under DP, by bins that exceed the noise."""
    positive, both = ranking.positive.value, (ranking.positive + ranking.negative).value
    places = np.arange(len(both))
    if not sample.noise:
        middles = (both.cumsum(0) - both / 2) / max(both.sum(), 1)
        places = (middles * _CALIBRATION_BINS).astype(int).clip(0, _CALIBRATION_BINS - 1)
    sums = np.stack([np.bincount(places, v) for v in (ranking.risk * both, positive, both)])
    least = 5 * sample.noise
    return [[p / n, within_unit(hits / n), n] for p, hits, n in sums.T.tolist() if n > least]


@np.errstate(all="ignore")
def curves_at_cuts(
    guess: NDArray[Any], cuts: Sequence[float], is_cut: NDArray[Any]
) -> dict[str, Any]:
    """Return the tables and curves of a histogram whose counts are known only between some cuts.

    Every count in them is exact. Only the calibration curve's predicted risks rest on the `guess`.
    """
    fine = Ranking.of_bins(Smooth(guess), cuts)
    places = np.array([0, *is_cut.tolist()]).cumsum(0)
    negative, positive = (
        np.bincount(places, v.value).round() for v in (fine.negative, fine.positive)
    )
    keys: dict[str, Any] = {"class_rows": [round(float(own.sum())) for own in (negative, positive)]}
    if not is_cut.any():
        return keys
    risk = np.bincount(places, fine.risk * guess.sum(0)) / (negative + positive)
    ranking = Ranking(risk, Smooth(negative), Smooth(positive), tuple(compress(cuts, is_cut)))
    keys |= {"roc": _roc(ranking), "thresholds": _by_threshold(ranking, ranking.cuts or ())}
    keys["calibration"] = calibration(Sample.of_counts(ranking.positive.value, 0), ranking)
    if ranking.has_cut(0.5):
        keys["confusion"] = ranking.confusion(0.5).value.astype(int).tolist()
    return keys


def _roc(ranking: Ranking) -> list[list[float]]:
    counts = np.stack([ranking.negative.value, ranking.positive.value], 1)[::-1].cumsum(0)
    rates = np.maximum.accumulate((counts / counts[-1]).clip(0, 1))
    wanted = np.linspace(0, 2, _POINTS_OF_A_CURVE)
    places = np.searchsorted(rates.sum(1), wanted).clip(max=len(rates) - 1)
    return [[0.0, 0.0], *rates[np.unique(places)].round(4).tolist()]


def _by_threshold(ranking: Ranking, risks: Sequence[float] = ROUND_RISKS) -> list[list[float]]:
    """Return the sensitivity and specificity at each of these risks that divides the rows."""
    found = []
    for threshold in filter(
        ranking.has_cut, ROUND_RISKS if len(risks) > len(ROUND_RISKS) else risks
    ):
        confusion = ranking.confusion(threshold)
        specificity, sensitivity = (
            (confusion.diagonal() / confusion.sum(1)).value.clip(0, 1).tolist()
        )
        if min(sensitivity, specificity) > 0.05:
            found.append([threshold, sensitivity, specificity])
    return found
