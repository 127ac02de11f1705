"""Scores from sums: what a held-out row adds to the tallies, and what their totals show."""

import math
from collections.abc import Mapping

import torch
from torch import Generator, Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.heads import one_hot
from secure_fed.learning.scores import classes, regression, survival
from secure_fed.learning.scores.classes import Ranking
from secure_fed.learning.scores.sample import Findings, Sample
from secure_fed.learning.tasks import label_scale
from secure_fed.plan.scores import Scores
from secure_fed.plan.tallies import Tallies
from secure_fed.study.keys.data_keys import Data


def tally(
    data: Data, tallies: Tallies, p: Tensor, rows: Rows, draws: Generator
) -> tuple[Tensor, Tensor]:
    """Two vectors for each row, whose outer product it adds to the tables, side by side.

    The groups lie one below the other. `draws` deals the rows, or whole patients, to them.
    """
    line, columns = _line_and_columns(data, tallies, p, rows.y)
    if tallies.groups == 1:
        return line, columns
    numbers = torch.randint(2**15, (len(rows),), generator=draws)
    if rows.patients is not None:
        # A keyed hash, since identifiers such as 1, 2, 3 can be guessed.
        numbers = (rows.patients * (draws.initial_seed() | 1)) >> 48
    group = one_hot(numbers % tallies.groups, tallies.groups)
    return (group[:, :, None] & line[:, None]).flatten(1), columns


def _line_and_columns(data: Data, tallies: Tallies, p: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    p = p.double()
    height, width = tallies.tables[-1].shape[-2:]
    only_line = torch.ones(len(y), 1, dtype=torch.bool)
    if data.task == "classification":
        columns = _binned(p[:, 1], tallies) if height == 2 else one_hot(p.argmax(1), height)
        return one_hot(y, height), columns
    if data.task == "multilabel":
        outcomes = torch.stack([y == 0, y == 1], 2)
        bins = _binned(p.flatten(), tallies).view(*p.shape, len(tallies.cuts) + 1)
        return only_line, (outcomes[..., None] & bins[:, :, None]).flatten(1)
    if data.task == "regression":
        (middle, unit), reach = label_scale(data), tallies.reach
        labels, errors = ((v / unit).clamp(-reach, reach) for v in (y - middle, p[:, 0] - y))
        return only_line, regression.moments_of(labels, errors)[:, :width]
    slots = torch.bucketize(y[:, 0].contiguous(), torch.tensor(tallies.times, dtype=torch.float64))
    return one_hot(2 * slots + y[:, 1].long(), height), _binned(p[:, 0], tallies)


def _binned(risk: Tensor, tallies: Tallies) -> Tensor:
    cuts = torch.tensor(tallies.cuts, dtype=torch.float64)
    return one_hot(torch.bucketize(risk.nan_to_num().contiguous(), cuts, right=True), len(cuts) + 1)


@torch.enable_grad()
def score_tallies(
    data: Data,
    tallies: Tallies,
    totals: Mapping[str, Tensor],
    noise: float = 0.0,
    threshold: float | None = None,
) -> Scores | None:
    """`noise` is the standard deviation of DP's noise on each total. None if they show no row."""
    table = torch.cat([totals[each.name] for each in tallies.tables], -1).double()
    if tallies.groups > 1:
        sample = Sample.of_groups(table)
    else:  # under DP a patient's rows weigh 1 in all, and otherwise they are not told apart
        independent = data.task != "regression" and (noise > 0 or not data.patient)
        sample = Sample.of_counts(table, noise, independent=independent)
    rows, found = _BY_TASK[data.task](data, tallies, sample, threshold or 0.5)
    if (count := round(float(rows.detach()))) <= 0:
        return None
    return Scores(count, **found.keys)


def _classes(
    data: Data, tallies: Tallies, sample: Sample, threshold: float
) -> tuple[Tensor, Findings]:
    found, confusion = Findings(sample), sample.totals
    if tallies.cuts:
        ranking = Ranking.of_bins(sample.totals, tallies.cuts)
        classes.add_ranking(found, ranking, threshold)
        confusion = ranking.confusion(0.5)
    classes.add_confusion(found, confusion)
    return confusion.sum(), found


def _labels(
    data: Data, tallies: Tallies, sample: Sample, threshold: float
) -> tuple[Tensor, Findings]:
    histograms = sample.totals.view(len(data.labels), 2, -1)
    pairs = zip(data.labels, histograms, strict=True)
    rankings = {name: Ranking.of_bins(histogram, tallies.cuts) for name, histogram in pairs}
    counts = histograms.sum((1, 2))
    rows = counts.median() if sample.noise else counts.max()
    return rows, classes.label_scores(sample, rankings, threshold)


def _amounts(data: Data, tallies: Tallies, sample: Sample, _: float) -> tuple[Tensor, Findings]:
    regression.add_moments(found := Findings(sample), sample.totals[0], label_scale(data)[1])
    return sample.totals[0, 0], found


def _follow_up(data: Data, tallies: Tallies, sample: Sample, _: float) -> tuple[Tensor, Findings]:
    """Each cell stands for its rows, which tie in time and in risk."""
    axes = [*tallies.times, math.inf], [0, 1], range(len(tallies.cuts) + 1)
    cells = torch.meshgrid(*(torch.tensor(a, dtype=torch.float64) for a in axes), indexing="ij")
    time, event, risk = (axis.flatten() for axis in cells)
    survival.add_survival(found := Findings(sample), risk, time, event, sample.totals.flatten())
    return sample.totals.sum(), found


_BY_TASK = {
    "classification": _classes,
    "multilabel": _labels,
    "regression": _amounts,
    "survival": _follow_up,
}
