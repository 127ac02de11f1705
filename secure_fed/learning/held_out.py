"""Scores from the sums over held-out rows, in a run without DP.

Merged cells settle some scores exactly, such as a sensitivity if both classes are cut at the
threshold. A score that ranks rows is first computed on a guess at how each cell's rows are spread.
Each site then adds up its rows' influences on that score, as the score's gradient gives them. Their
total corrects the guess to first order, and the total of their squares is the score's variance.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from secure_fed.arrays import Array, all_of_kind, as_array
from secure_fed.plan import evaluation
from secure_fed.plan.evaluation import KNOWN_TABLE, KNOWN_TOTALS, VERDICTS
from secure_fed.plan.scores import TITLES, Scores
from secure_fed.plan.terms import Terms
from secure_fed.scores.derivatives import Floats
from secure_fed.scores.sample import LEAST_FREEDOM, Sample, ScoreSheet, interval_of, within_unit
from secure_fed.tasks.cells import Merging

Key = tuple[str | None, str]  # a score's label, if it is one label's own, and its name

_CORRECTED = ("auc", "auprc", "concordance", "brier")
_LEAST_EVENTS_OF_AUPRC = 50  # times `min_cell`; with fewer, its correction is too rough
_STEPS_OF_A_SPREAD = 16
_SPREAD_OF_OVERLAP = 0.02  # images' Dice may differ far less than calls that are right or wrong
_ADVICE = "Raise evaluation.holdout, or set evaluation.path to labelled rows."


@dataclass(frozen=True)
class RawScore:
    """A score before any correction. It has no `gradient` if it is one of the mean scores."""

    value: float
    interval: list[float] | None
    gradient: Floats | None = None
    is_exact: bool = True


class Released:
    """What a round's sums have shown so far. `known` holds them under the names of the fields."""

    def __init__(self, terms: Terms, known: Mapping[str, Array]) -> None:
        self._terms, self._task, self._table = terms, terms.task, evaluation.score_table_of(terms)
        self._known, self._cells = all_of_kind(known, tensors=False), evaluation.cells_of(terms)

    @cached_property
    def merging(self) -> Merging | None:
        """The cells in which the table may be summed, if there are any."""
        if self._cells is None:
            return Merging.none(math.prod(self._table.shape))
        if VERDICTS not in self._known:
            return None
        passed = self._known[VERDICTS].astype(bool).tolist()
        return self._cells.merge(dict(zip(self._cells.regions, passed, strict=True)))

    @cached_property
    def _sheet(self) -> tuple[ScoreSheet, int] | None:
        """The scores of the guess at the table, and its number of rows."""
        if KNOWN_TABLE not in self._known or self.merging is None:
            return None
        guess = self.merging.spread(self._known[KNOWN_TABLE].ravel())
        independent = self._task.table_has_counts and not self._terms.data.patient
        sheet = ScoreSheet(
            Sample.of_counts(guess.reshape(self._table.shape), 0, independent=independent)
        )
        with np.errstate(all="ignore"):
            rows = self._task.score_totals(
                sheet, self._table, self._terms.evaluation.threshold or 0.5
            )
        return sheet, round(rows)

    @cached_property
    def rows(self) -> int:
        """The number of held-out rows, or 0 if no sum has shown it."""
        if KNOWN_TOTALS in self._known:
            return round(float(self._known[KNOWN_TOTALS][0]))
        return self._sheet[1] if self._sheet else 0

    @cached_property
    def estimates(self) -> dict[Key, RawScore]:
        """Each score that the sums settle, or that can be corrected."""
        if self.rows <= 0:
            return {}
        found = self._of_table()
        if KNOWN_TOTALS in self._known:
            totals = self._known[KNOWN_TOTALS][1:].tolist()
            for name, total in zip(self._task.mean_scores, totals, strict=True):
                value = within_unit(total / self.rows)
                found[None, name] = RawScore(value, self._of_share(name, value))
        return found

    def _of_table(self) -> dict[Key, RawScore]:
        if self._sheet is None or self.merging is None:
            return {}
        sheet, found = self._sheet[0], {}
        for label, own in ((None, sheet), *sheet.by_label.items()):
            for name, score in own.scores.items():
                gradient = sheet.sample.gradient(score)
                if self.merging.settles(gradient):
                    found[label, name] = RawScore(own.keys[name], own.intervals.get(name), gradient)
                elif name in _CORRECTED and (name != "auprc" or self._has_many_events(own)):
                    found[label, name] = RawScore(own.keys[name], None, gradient, is_exact=False)
        return found

    def _has_many_events(self, sheet: ScoreSheet) -> bool:
        events = (own.keys["events"] for own in sheet.by_label.values() or [sheet] if own.scores)
        return bool(min(events) >= _LEAST_EVENTS_OF_AUPRC * self._terms.privacy.min_cell)

    def _of_share(self, name: str, value: float) -> list[float] | None:
        if name != "accuracy" or self._terms.data.patient:
            return None
        counts = np.array([value, 1 - value]) * self.rows
        sheet = ScoreSheet(sample := Sample.of_counts(counts.round(), 0))
        sheet.add_share(name, sample.totals[0], sample.totals.sum())
        return sheet.intervals.get(name)

    @cached_property
    def unsettled(self) -> list[Key]:
        """The scores whose influences are summed, in order. The Brier score alone gets no sum."""
        keys = [key for key, each in self.estimates.items() if each.interval is None]
        keys.sort(key=lambda key: self.estimates[key].is_exact)
        return [] if keys == [(None, "brier")] else keys[: evaluation.influence_slots(self._terms)]

    def units(self, key: Key) -> tuple[float, float]:
        """Return the steps in which a site rounds the total of influences, and of their squares.

        The first is about one row's part. Finer totals could be solved for the table's entries.
        """
        sites, name, value = len(self._terms.sites), key[1], self.estimates[key].value
        usual = {"rmse": value**2, "mae": value**2, "r2": (1 - value) ** 2}.get(name)
        usual = _SPREAD_OF_OVERLAP**2 if name in ("dice", "iou") else usual
        usual = max(value * (1 - value), 1 / self.rows) if usual is None else max(usual, 1e-200)
        return 1 / (self.rows * math.sqrt(sites)), usual / (self.rows * sites * _STEPS_OF_A_SPREAD)

    def scores(self, influences: Array | None, reason: str | None) -> Scores:
        """Return the scores, given any totals of influences, and any reason for a missing table."""
        sheet = self._sheet[0] if self._sheet else None
        labels = list(sheet.by_label) if sheet else []
        keys = {label: self._details(label, labels) for label in (None, *labels)}
        summed = [] if influences is None else as_array(influences).T.tolist()
        totals = dict(zip(self.unsettled, summed, strict=False))
        for (label, name), each in self.estimates.items():
            value, ends = each.value, each.interval
            if (label, name) in totals:
                (shift, spread), units = totals[label, name], self.units((label, name))
                if not each.is_exact:
                    value = within_unit(value + shift * units[0])
                    # The influences are the guess's, and a score that is nearer to 1 varies less.
                    spread *= min(1, value * (1 - value) / (each.value * (1 - each.value) or 1))
                ends = interval_of(name, value, spread * units[1], self._freedom(keys[label]))
            elif not each.is_exact:
                continue
            keys[label][name] = value
            keys[label]["intervals"] |= {name: ends} if ends else {}
        for own in keys.values():
            if {"sensitivity", "specificity", "ppv", "npv"} & own.keys():
                own["threshold"] = self._terms.evaluation.threshold or 0.5
        by_label = {
            name: replace(counted, **keys[name])
            for name in labels
            if sheet and (counted := Scores(sheet.keys["by_label"][name].rows)).rows
        }
        scores = Scores(self.rows, **keys[None], by_label=by_label)
        return replace(scores, withheld=reason or self._what_is_merged(scores, labels))

    def _details(self, label: str | None, labels: list[str]) -> dict[str, Any]:
        """Return the fields of `Scores` that are not single scores: counts, tables and curves."""
        found: dict[str, Any] = {}
        if self._sheet and self.merging and self.merging.is_whole:
            own = self._sheet[0].by_label[label] if label else self._sheet[0]
            found = {k: v for k, v in own.keys.items() if k not in (*TITLES, "by_label")}
        elif self._sheet and (label or not labels):
            found = self._merged_details[labels.index(label) if label else 0]
        return found | {"intervals": {}}

    @cached_property
    def _merged_details(self) -> list[dict[str, Any]]:
        assert self._cells and self.merging and self._sheet  # noqa: PT018
        guess = self._sheet[0].sample.totals.value.ravel()
        found = self._cells.details(self._table, self.merging, guess)
        if self._sheet[0].by_label:  # a label has no confusion matrix of its own
            return [
                {k: v for k, v in own.items() if k not in ("confusion", "class_rows")}
                for own in found
            ]
        return found

    def _freedom(self, keys: Mapping[str, Any]) -> float:
        """Return the degrees of freedom of a variance, which a rare outcome's rows may carry."""
        terms, events = self._terms, keys.get("events") or self.rows
        declared = sum(site.rows for site in terms.sites.values()) * terms.evaluation.holdout
        units_to_a_row = min(1, declared / self.rows) if terms.data.patient else 1
        return max(LEAST_FREEDOM, min(events, self.rows - events or self.rows) * units_to_a_row - 1)

    def _what_is_merged(self, scores: Scores, labels: list[str]) -> str | None:
        if self._cells is None or VERDICTS not in self._known:
            return None
        few = too_few(self._terms)
        if self.merging is None:
            cause = f"{self._cells.needs} has {few}"
            return f"No table of held-out rows was released, since {cause}. {_ADVICE}"
        if self.merging.is_whole:
            return None
        text = (
            f"The held-out rows were counted only in cells of {self._terms.privacy.min_cell} "
            "patients or more, from three sites or more. A score or a plot that needs smaller "
            "cells is left out, and curves are coarse."
        )
        if lost := [name for name in labels if name not in scores.by_label]:
            text += (
                f" These labels have no scores, and are not in the mean AUC: {', '.join(lost)}. "
                f"An outcome of each, or the set of rows that lack it, has {few}."
            )
        return text


def too_few(terms: Terms) -> str:
    """Return the words for a group that fails its test, as in "a class has ..."."""
    return (
        f"fewer than {terms.privacy.min_cell} held-out patients (privacy.min_cell), or has them "
        "at fewer than three sites"
    )


def too_few_in_all(terms: Terms) -> Scores:
    """Return the record of a run whose held-out rows are too few for any total."""
    reason = (
        f"No total over held-out rows was released, since that needs {terms.privacy.min_cell} "
        f"patients (privacy.min_cell) from three sites or more{terms.task.telling_rows_are}."
    )
    return Scores(0, withheld=f"{reason} {_ADVICE}")
