"""Survival curves: the plots, the tables and `survival.csv`."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from secure_fed.analyses.cox import curve_groups, medians
from secure_fed.analyses.cox.disclosure import CurveBins
from secure_fed.analyses.cox.estimator import CurveEstimate
from secure_fed.analyses.cox.spreading import CountedCurve, SpreadCounts
from secure_fed.analyses.cox.times import (
    CENSORED,
    COMPETING,
    ENTRY,
    EVENT,
    curve_times,
    has_entries,
    table_shape,
    ticks,
)
from secure_fed.analyses.cox.weighted import on_grid
from secure_fed.analyses.inference.halves import NOISE, Arrays
from secure_fed.analyses.inference.limbs import Floats, join
from secure_fed.methods import Curve, Curves, Result, Section, Table, Terms
from secure_fed.plan.results import Cell

FILE = "survival.csv"
COLUMNS = ("group", "time", "at_risk", "survival", "low", "high")
WITH_COMPETING = ("cumulative_incidence", "competing_incidence")
EVERYONE = "all"

_CLEAR_OF_NOISE = 3  # standard deviations


@dataclass(frozen=True)
class _Line:
    name: str
    values: CurveEstimate
    before: CurveEstimate  # just before each time
    counted: CountedCurve


class PublishedCurves:
    """The survival curves that are published from the sum `curves`, if it opened.

    Without DP, `bins` says what that sum counted.
    """

    def __init__(self, terms: Terms, total: Arrays | None, bins: CurveBins | None) -> None:
        self._terms, self._least, self._bins = terms, terms.privacy.min_cell, bins
        self._grid, self._total = sorted(curve_times(terms)), total or {}
        self._noise = float(self._total.get("curves" + NOISE, 0))
        self._fewest = np.full(len(self._grid), self._least - 1e-6)  # at risk, for a point

    def results(self) -> Iterator[Result]:
        """Yield a plot and a table for all patients and for each column, and then the file."""
        rows, competes = list[list[Cell]](), bool(self._terms.data.competing)
        halfway = list[list[Cell]]()
        yield Section("Cumulative incidence" if competes else "Survival", self._explanation())
        for title, lines in self._plots():
            rows += [row for line in lines for row in self._rows(line)]
            if shown := [line for line in lines if self._followed(line)]:
                measure = "Cumulative incidence of the event" if competes else "Free of the event"
                curves = list(map(self._curve, shown))
                time, marks = self._terms.data.time or "", [0.0, *ticks(self._terms)]
                marks = marks[: 1 + bisect_left(marks, max(curve.times[-1] for curve in curves))]
                yield Curves(time, measure, curves, title, joined=True, ticks=marks)
                found = [(line.name, self._median(line)) for line in shown]
                halfway += [[name, *median] for name, median in found]
                yield from (self._at_risk(shown), self._medians(found))
            else:
                text = "No curve is shown, since it would rest on too few patients or sites."
                yield Section(title, [text])
        yield Table((*COLUMNS, *WITH_COMPETING * competes), rows, file=FILE)
        yield Table(medians.COLUMNS, halfway, file=medians.FILE)

    def clock(self) -> Floats:
        """Return the share with the event before 0 and before each time of the grid.

        It is scaled to a mean of 0 and a deviation of 1 over the events, or else is 0 throughout.
        """
        for counted in next(self._binned(), []):
            line, events = self._line(EVERYONE, counted), counted.table[EVENT]
            shares = np.insert(1 - line.before.survival, 0, 0)
            in_slots = np.interp(np.arange(len(events)), np.arange(-1, len(events) - 1, 2), shares)
            mean = np.average(in_slots, weights=events)
            if (spread := np.sqrt(np.average((in_slots - mean) ** 2, weights=events))) > 1e-6:
                return np.asarray((shares - mean) / spread)
        return np.zeros(1 + len(self._grid))

    def _median(self, line: _Line) -> list[float | None]:
        found = medians.median_of(self._grid[: len(self._followed(line))], line.before, line.values)
        return [found[0], None, None] if self._terms.private else found

    def _medians(self, found: Sequence[tuple[str, list[float | None]]]) -> Table:
        width = 2 if self._terms.private else 3
        rows = [[name, *medians.written(*median)][:width] for name, median in found]
        caption = "The time by which half have had the event, as far as the curve goes"
        return Table(["", f"Median {self._terms.data.time}", "95% interval"][:width], rows, caption)

    def _plots(self) -> Iterator[tuple[str, list[_Line]]]:
        columns = self._noised() if self._terms.private else self._binned()
        yield "All patients", [self._line(EVERYONE, each) for each in next(columns, [])]
        for column, curves in zip(curve_groups(self._terms), columns, strict=False):
            name, order = column[0].column, {f.category: n for n, f in enumerate(column)}
            curves.sort(key=lambda c: (len(c.categories), order.get(c.categories[0], len(order))))
            lines = [self._line(f"{name}={' or '.join(c.categories)}", c) for c in curves]
            yield f"By {name}", lines

    def _binned(self) -> Iterator[list[CountedCurve]]:
        """Yield the curve of all patients, and then the curves of each column."""
        sums, sites = [self._total["curves"]] if self._total else [], len(self._terms.sites)
        if "curve_weights" in self._total:
            sums += list(on_grid(join(self._total["curve_weights"], sites).astype(np.float64)))
        for column in zip(*map(self._spread, sums), strict=True):
            each = zip(*column, strict=True)
            yield [replace(own, weights=[c.table for c in more]) for own, *more in each]

    def _spread(self, below: Floats) -> Iterator[list[CountedCurve]]:
        if self._bins and self._bins.everyone:
            spread = SpreadCounts(self._bins, below, self._bins.everyone, self._least)
            yield [spread.everyone()]
            yield from (list(spread.groups(groups)) for groups in self._bins.columns.values())

    def _noised(self) -> Iterator[list[CountedCurve]]:
        """Yield the same under DP, and end each curve where it is lost in the noise."""
        if not self._total:
            return
        tables = self._total["curves"].reshape(-1, *table_shape(self._terms)).copy()
        tables[:, COMPETING:ENTRY] *= bool(self._terms.data.competing)
        on_grid = tables[0, :, 1::2]
        if on_grid.sum() < _CLEAR_OF_NOISE * self._noise * on_grid.size**0.5:
            tables[..., 1::2] = 0  # the times are not rounded, so these slots are all noise
        slots_left = (tables[0] != 0).sum(0)[::-1].cumsum()[::-1][1::2]
        self._fewest = self._fewest.clip(_CLEAR_OF_NOISE * self._noise * np.sqrt(slots_left))
        each, always = iter(tables), np.ones(len(self._grid), bool)
        yield [CountedCurve([], next(each), always, ~always)]
        for column in curve_groups(self._terms):
            yield [CountedCurve([f.category or ""], next(each), always, ~always) for f in column]

    def _line(self, name: str, counted: CountedCurve) -> _Line:
        values = counted.estimated(self._least)
        if self._terms.private:  # noise may turn a curve back for a while
            values = replace(
                values,
                at_risk=values.at_risk
                if has_entries(self._terms)
                else np.minimum.accumulate(values.at_risk),
                survival=np.minimum.accumulate(values.survival),
                competing=np.maximum.accumulate(values.competing.clip(0, 1)),
            )
        return _Line(name, values, counted.estimated(self._least, just_before=True), counted)

    def _followed(self, line: _Line) -> list[int]:
        """Return the places of the times until too few are at risk, once enough have been."""
        is_enough = line.values.at_risk >= self._fewest
        first = int(is_enough.argmax()) * has_entries(self._terms)
        return list(range(first + int(np.cumprod(is_enough[first:]).sum())))

    def _rows(self, line: _Line) -> Iterator[list[Cell]]:
        is_listed = line.counted.is_listed & (line.values.at_risk >= self._fewest)
        for t in filter(is_listed.__getitem__, self._followed(line)):
            of, time = line.values, self._grid[t]
            if line.counted.has_hidden_ties[t]:  # between two whole times, the curve is known
                of, time = line.before, time - 0.5
            interval = [None] * 2 if self._terms.private else [float(of.low[t]), float(of.high[t])]
            survival = float(of.survival[t])
            more = [1 - survival, float(of.competing[t])] if self._terms.data.competing else []
            yield [line.name, time, round(of.at_risk[t]), survival, *interval, *more]

    def _curve(self, line: _Line) -> Curve:
        of, times = line.values, self._followed(line)
        values = np.array([of.survival, of.low, of.high])[: 1 if self._terms.private else 3, times]
        values = np.insert(values, 0, 1, axis=1)
        values[0] = np.minimum.accumulate(values[0])
        if self._terms.data.competing:
            values = 1 - values[[0, 2, 1][: len(values)]]
        return Curve(line.name, [0.0, *(self._grid[t] for t in times)], *values.tolist())

    def _at_risk(self, lines: Sequence[_Line]) -> Table:
        """Return the numbers at risk at round times."""

        def cell(line: _Line, time: int) -> str:
            count = line.values.at_risk[time]
            if time not in self._followed(line) or count < self._fewest[time]:
                return "–"
            return (
                f"{count:,.0f}"
                if line.counted.is_listed[time]
                else f"about {5 * round(count / 5):,}"
            )

        hidden = "lost in the noise" if self._terms.private else f"under about {self._least}"
        last = max(len(self._followed(line)) for line in lines)
        first = "Ever" if has_entries(self._terms) else "0"
        places = [t for t in map(self._grid.index, ticks(self._terms)) if t < last]
        return Table(
            [f"At risk at {self._terms.data.time}", first, *(f"{self._grid[t]:g}" for t in places)],
            [
                [e.name, f"{e.counted.table[:ENTRY].sum():,.0f}", *(cell(e, t) for t in places)]
                for e in lines
            ],
            "The patients who were followed to that time, or longer. A dash stands for a number "
            f"that is {hidden}.",
        )

    def _explanation(self) -> list[str]:
        data, method = self._terms.data, "Kaplan–Meier estimates"
        if data.competing:
            others = f"{data.label} = {' or '.join(data.competing)}"
            method = f"Aalen–Johansen estimates, in which {others} competes with the event"
        if has_entries(self._terms):
            method += ", in which each patient is at risk only after entry"
        points = (
            "The counts have DP's noise, so no interval is given, and a curve ends where the "
            "number at risk is lost in that noise. The coordinator saw small cells only with "
            "the noise."
            if self._terms.private
            else "The bands are 95% intervals. Events and censored patients were counted only in "
            f"spans of time that hold {self._least} or more from three sites or more, and are "
            f"spread evenly within those. {FILE} lists the times at which the number at risk is "
            "exact. Small groups share a curve."
        )
        adjusted = "not adjusted"
        if "curve_weights" in self._total:
            adjusted = "weighted, with robust intervals and unweighted numbers at risk"
        return [
            f"These are {method}. They are over all sites, are {adjusted}, and include patients "
            "whom the model left out for a missing value. Straight lines join the points.",
            " ".join([points, *self._joined_ways()]),
        ]

    def _joined_ways(self) -> Iterator[str]:
        names = {CENSORED: "censored patients", EVENT: "events", COMPETING: "competing events"}
        for way, counted in enumerate(self._bins.ways if self._bins and self._total else ()):
            if counted != way:
                yield (
                    f"There are fewer than {self._least} {names[way]}, so they were counted with "
                    f"the {names[int(counted)]}, and a curve may be off by that many patients."
                )
