"""Rebuild held-out rows, each as a label and a score, from an honest run's sums and its metrics."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.held_out import Released
from secure_fed.learning.scores import exact
from secure_fed.plan.evaluation import KNOWN_TABLE, KNOWN_TOTALS, score_table_of
from secure_fed.plan.plan import Plan
from secure_fed.runtime.coordinator_half import CoordinatorHalf
from secure_fed.runtime.held_out import held_out_scores
from secure_fed.threat_models.federation import federation
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.honest import HonestRounds
from secure_fed.threat_models.lab import Lab

Table = NDArray[Any]  # counts by label, and by bin of predicted risk or by the class called

_SIZES = (40, 42, 42)
_ROUNDS = 2
_FEW = 10  # a group counts as rebuilt if its label, its scores and a size below this are known
_MOST_CLASSES = 40  # the attack solves for every entry of the table at once


def small_cells(lab: Lab) -> Iterator[Finding]:
    """Follow the protocol, and look for counts of few rows in what it opens and publishes."""
    if len(lab.study.data.classes) > _MOST_CLASSES:
        return
    rows, arms = lab.dealt(_SIZES), []
    for epsilon, least in ((None, 1), (lab.study.privacy.epsilon, lab.study.privacy.min_cell)):
        plan = lab.plan_of(
            rows,
            lab.backend,
            epsilon,
            rounds=_ROUNDS,
            evaluation={"holdout": 0.2},
            training={"batch_size": 8},
            privacy={"min_cell": least},
        )
        against = lab.protections if epsilon else f"privacy.min_cell = {least}"
        arms.append([Trial(against, found) for found in _rebuilt(plan, rows)])
    sources = {
        "sums": ("curious coordinator", "Solve the sums over held-out rows for small counts"),
        "metrics": ("reader of the results", "Subtract the published scores from one another"),
    }
    measure = f"held-out rows whose label and score are found, in groups of under {_FEW}"
    for (name, (adversary, attempt)), control, defended in zip(sources.items(), *arms, strict=True):
        yield Finding(f"held-out-{name}", adversary, attempt, measure, 1, control, defended)


def _rebuilt(plan: Plan, rows: Mapping[str, Rows]) -> tuple[int, int]:
    """Return the rows that are rebuilt from the sums, and from the published scores."""
    with federation(plan, rows) as made:
        rounds = HonestRounds(made)
        for _ in range(plan.rounds):
            rounds.run_round(scored=True)
    half, scores = rounds.coordinator, held_out_scores(rounds.coordinator)
    if scores is None:
        return 0, 0
    truth = _true_table(plan, half, Rows.join(rows.values()))
    if plan.private:  # noise leaves small counts at random, so a guess must be right throughout
        is_right = np.array_equal(half.carry[KNOWN_TABLE].numpy().round(), truth)
        return (int(truth[truth < _FEW].sum()),) * 2 if is_right else (0, 0)
    return from_sums(plan, half, truth), from_metrics(plan, scores.as_metrics(), truth)


def _true_table(plan: Plan, half: CoordinatorHalf, rows: Rows) -> Table:
    """Return the table that only the judge of the attack may see."""
    network = Extractor(plan)
    network.load(half.model)
    p = network.probabilities(network.prepare(rows.x), ensemble_head(half.model, len(plan.sites)))
    labels, scores = plan.task.table_entries(score_table_of(plan), exact(p), rows.y.numpy())
    return np.asarray(labels.astype(float).T @ scores.astype(float))


def from_sums(plan: Plan, half: CoordinatorHalf, truth: Table) -> int:
    """Treat each opened count as a linear equation, and solve for every group of one label."""
    table, known = score_table_of(plan), half.carry
    equations: list[tuple[Table, float]] = []
    if KNOWN_TOTALS in known:
        rows, right = known[KNOWN_TOTALS][:2].tolist()
        is_right: Table = np.equal(*np.indices(truth.shape))
        if table.cuts:
            is_right = np.equal.outer([0, 1], np.arange(table.shape[1]) >= table.calls[-1])
        equations += [(is_right.ravel(), right), (~is_right.ravel(), rows - right)]
    if KNOWN_TABLE in known and (merging := Released(plan, known).merging):
        totals = known[KNOWN_TABLE].flatten().tolist()
        equations += [(merging.first == first, totals[first]) for first in set(merging.first)]
    if not equations:
        return 0
    matrix, counts = (np.array(each, dtype=float) for each in zip(*equations, strict=True))
    # Entries that no equation tells apart form one group. A group within a count of 0 is empty.
    labels = np.indices(truth.shape)[0].ravel()
    groups, group_of = np.unique(np.vstack([matrix, labels]), axis=1, return_inverse=True)
    is_open = ~groups[:-1][counts == 0].any(0)
    system = groups[:-1, is_open]
    inverse = np.linalg.pinv(system)
    is_solved, found = np.isclose(np.diag(inverse @ system), 1), (inverse @ counts).round()
    true = np.bincount(group_of.ravel(), truth.ravel())[is_open]
    return int(found[is_solved & (found < _FEW) & (found == true)].sum())


def from_metrics(plan: Plan, metrics: Mapping[str, Any], truth: Table) -> int:
    """Turn the published tables and curves back into counts, and subtract neighbouring ones."""
    if not score_table_of(plan).cuts:
        counts = np.array(metrics["confusion"] or metrics["partial_confusion"] or np.nan, float)
        return int(truth[(counts == truth) & (truth < _FEW)].sum())
    if metrics["events"] is None:
        return 0
    both = np.array([metrics["scored_rows"] - metrics["events"], metrics["events"]])
    # Each point counts the negative and the positive rows below some score.
    points = [both * 0, both, *(both * (1 - np.array(rates)) for rates in metrics["roc"])]
    points += [both * [right, 1 - found] for _, found, right in metrics["thresholds"]]
    bins = [[rows * (1 - rate), rows * rate] for _, rate, rows in metrics["calibration"]]
    points += [*np.cumsum(bins, 0), *([np.array(c)[:, 0]] if (c := metrics["confusion"]) else [])]
    true = {(0, 0), *map(tuple, truth.cumsum(1).T)}
    steps = (
        np.subtract(high, low)
        for low, high in pairwise(sorted({tuple(point.round()) for point in points}))
        if {low, high} <= true
    )
    return int(sum(step[step < _FEW].sum() for step in steps))
