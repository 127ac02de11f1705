"""Survival curves: what a site counts, and the plots, tables and `survival.csv` made from it."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from secure_fed.analyses.cox import curve_groups
from secure_fed.analyses.cox.disclosure import Times, choose_times, split_groups
from secure_fed.analyses.cox.estimator import CurveEstimate, estimate
from secure_fed.analyses.cox.times import curve_times, table_shape, ticks
from secure_fed.analyses.inference.halves import NOISE, Arrays
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.small_cells import seen_by_coordinator
from secure_fed.data.rows import Rows
from secure_fed.learning.formula import Design
from secure_fed.methods import Curve, Curves, Result, Section, Table, Terms
from secure_fed.plan.formula import Formula
from secure_fed.plan.results import Cell
from secure_fed.privacy.bounding import Products

FILE = "survival.csv"
COLUMNS = ("group", "time", "at_risk", "survival", "low", "high")
WITH_COMPETING = ("cumulative_incidence", "competing_incidence")
EVERYONE = "all"

_CLEAR_OF_NOISE = 3  # standard deviations


def tally(terms: Terms, rows: Rows) -> Products:
    """Return each row's counts: its curves, times how and when its follow-up ends."""
    grid, (time, way) = sorted(curve_times(terms)), rows.y.numpy().T
    ways, slots = table_shape(terms)
    slot = np.searchsorted(grid, time, "left") + np.searchsorted(grid, time, "right")
    endings = (way * slots + slot)[:, None] == np.arange(ways * slots)
    groups = tuple((factor,) for column in curve_groups(terms) for factor in column)
    members = torch.ones(len(rows), 1 + len(groups), dtype=torch.float64)
    if groups:
        members[:, 1:] = Design(Formula(groups, "log"), terms.data).terms(rows.x).nan_to_num()
    return Products(members, torch.from_numpy(endings))


def exact_counts(terms: Terms, rows: Rows) -> torch.Tensor:
    """Return the total of `tally`, computed a piece at a time to save memory."""
    pieces = torch.split(torch.arange(len(rows)), 20_000)
    return torch.stack([tally(terms, rows.take(piece)).total() for piece in pieces]).sum(0)


@dataclass(frozen=True)
class _Line:
    name: str
    values: CurveEstimate
    patients: float
    times: Times


class PublishedCurves:
    """The survival curves that are published from the opened sum `curves`."""

    def __init__(self, terms: Terms, total: Arrays) -> None:
        self._terms, self._least = terms, terms.privacy.min_cell
        self._noise = float(total.get("curves" + NOISE, 0))
        self._grid = sorted(curve_times(terms))
        self._tables = total["curves"].reshape(-1, *table_shape(terms)).copy()
        on_grid = self._tables[0, :, 1::2]
        if on_grid.sum() < _CLEAR_OF_NOISE * self._noise * on_grid.size**0.5:
            self._tables[..., 1::2] = 0  # the times are not rounded, so these slots are all noise

    def results(self) -> Iterator[Result]:
        """Yield a plot and a table for all patients and for each column, and then the file."""
        rows, competes = list[list[Cell]](), bool(self._terms.data.competing)
        yield Section("Cumulative incidence" if competes else "Survival", self._explanation())
        for title, lines in self._plots():
            rows += [row for line in lines for row in self._rows(line)]
            if shown := [line for line in lines if self._followed(line, line.times.drawn)]:
                measure = "Cumulative incidence of the event" if competes else "Free of the event"
                curves = list(map(self._curve, shown))
                time, marks = self._terms.data.time or "", [0.0, *ticks(self._terms)]
                marks = marks[: 1 + bisect_left(marks, max(curve.times[-1] for curve in curves))]
                yield Curves(time, measure, curves, title, joined=True, ticks=marks)
                yield self._at_risk(shown)
            else:
                text = "No curve is shown, since it would rest on too few patients or events."
                yield Section(title, [text])
        yield Table((*COLUMNS, *WITH_COMPETING * competes), rows, file=FILE)

    def _plots(self) -> Iterator[tuple[str, list[_Line]]]:
        tables, preferred = iter(self._tables), curve_times(self._terms)
        everyone, places = next(tables), list(map(self._grid.index, preferred))
        times = Times(places, places, places[: len(ticks(self._terms))])
        if not self._terms.private:
            times = choose_times([everyone], times, self._least)
        yield "All patients", [self._line(EVERYONE, everyone, times)]
        for column in curve_groups(self._terms):
            name, groups = column[0].column, {f.category or "": next(tables) for f in column}
            found = [([category], counts, times) for category, counts in groups.items()]
            if not self._terms.private:
                found = list(split_groups(everyone, groups, times, self._least))
                found.sort(key=lambda each: (len(each[0]), list(groups).index(each[0][0])))
            named = ((f"{name}={' or '.join(each)}", counts, own) for each, counts, own in found)
            yield f"By {name}", [self._line(*each) for each in named]

    def _line(self, name: str, counts: Floats, times: Times) -> _Line:
        values = estimate(counts)
        if self._terms.private:  # noise may turn a curve back for a while
            values = replace(
                values,
                at_risk=np.minimum.accumulate(values.at_risk),
                survival=np.minimum.accumulate(values.survival),
                competing=np.maximum.accumulate(values.competing.clip(0, 1)),
            )
        return _Line(name, values, counts.sum(), times)

    def _followed(self, line: _Line, times: Sequence[int]) -> list[int]:
        """Return, in order, those of the times at which enough patients are at risk."""
        slots_left = (self._tables[0] != 0).sum(0)[::-1].cumsum()[::-1][1::2]
        fewest = np.maximum(self._least, _CLEAR_OF_NOISE * self._noise * np.sqrt(slots_left))
        is_enough = np.cumprod(line.values.at_risk >= fewest)
        return [time for time in sorted(times) if is_enough[time]]

    def _rows(self, line: _Line) -> Iterator[list[Cell]]:
        of = line.values
        for t in self._followed(line, line.times.exact):
            interval = [None] * 2 if self._terms.private else [float(of.low[t]), float(of.high[t])]
            survival = float(of.survival[t])
            more = [1 - survival, float(of.competing[t])] if self._terms.data.competing else []
            yield [line.name, self._grid[t], round(of.at_risk[t]), survival, *interval, *more]

    def _curve(self, line: _Line) -> Curve:
        of, times = line.values, self._followed(line, line.times.drawn)
        values = np.array([of.survival, of.low, of.high])[: 1 if self._terms.private else 3, times]
        steps = 2 ** np.floor(np.log2(max(line.patients / 2, 2)))  # coarser than one patient
        values = np.where(
            np.isin(times, line.times.exact), values, (values * steps).round() / steps
        )
        values = np.insert(values, 0, 1, axis=1)
        values[0] = np.minimum.accumulate(values[0])
        if self._terms.data.competing:
            values = 1 - values[[0, 2, 1][: len(values)]]
        return Curve(line.name, [0.0, *(self._grid[t] for t in times)], *values.tolist())

    def _at_risk(self, lines: Sequence[_Line]) -> Table:
        """Return the numbers at risk at round times, or at the nearest published times."""
        marks = ticks(self._terms)
        known = [{*self._followed(e, [*e.times.exact, *e.times.counted])} for e in lines]

        def column(mark: float) -> int:
            near = [t for t in set.intersection(*known) if abs(self._grid[t] - mark) < marks[0] / 2]
            return min(near or [self._grid.index(mark)], key=lambda t: abs(self._grid[t] - mark))

        def cell(line: _Line, shown: set[int], time: int) -> str:
            count = line.values.at_risk[time]
            return f"{count:,.0f}" if time in shown or count == 0 else "–"

        places = list(map(column, marks))
        with_anyone = sum(any(line.values.at_risk[t] for line in lines) for t in places)
        places = places[: with_anyone + 1]
        return Table(
            [f"At risk at {self._terms.data.time}", "0", *(f"{self._grid[t]:g}" for t in places)],
            [
                [line.name, f"{line.patients:,.0f}", *(cell(line, shown, t) for t in places)]
                for line, shown in zip(lines, known, strict=True)
            ],
            "The patients who were followed to that time, or longer. A dash hides a number that "
            + (
                "is lost in the noise." if self._terms.private else "would give a small count away."
            ),
        )

    def _explanation(self) -> list[str]:
        data, method = self._terms.data, "Kaplan–Meier estimates"
        if data.competing:
            others = f"{data.label} = {' or '.join(data.competing)}"
            method = f"Aalen–Johansen estimates, in which {others} competes with the event"
        points = (
            "The counts have DP's noise, so no interval is given, and a curve ends where the "
            "number at risk is lost in that noise."
            if self._terms.private
            else "The bands are 95% intervals. Points are placed so that no step, and no "
            f"difference between curves, rests on fewer than {self._least} patients. So a curve "
            "may end before the last events, and small groups may share one."
        )
        return [
            f"These are {method}. They are over all sites, are not adjusted, and include patients "
            "whom the model left out for a missing value. Straight lines join the points.",
            f"{points} {seen_by_coordinator(self._terms)}",
        ]
