"""The rows of a regression without DP, as its first sum shows them; and what cannot be fitted."""

import math
from collections.abc import Iterator

import numpy as np

from secure_fed.methods import Result, Section
from secure_fed.methods.inference.halves import Arrays, cells_table
from secure_fed.methods.inference.likelihood import Likelihood
from secure_fed.methods.inference.limbs import join, mean_and_deviation


class Cohort:
    """`means` and `deviations` are the terms', over the rows that are `used`."""

    def __init__(self, likelihood: Likelihood, total: Arrays) -> None:
        self._likelihood, sites = likelihood, len(likelihood.terms.sites)
        self.rows, self.units, self._impossible = map(int, total["rows"])
        self._cells = dict(zip(likelihood.formula.columns, total["cells"].astype(int), strict=True))
        moments = join(total["moments"], sites)
        self.used, self.outcomes = int(moments[0, 0]), float(moments[-2, 1])
        means, deviations = np.array([mean_and_deviation(*each) for each in moments]).T
        self.means, self.deviations = means[:-2], deviations[:-2]
        self.outcome, self.exposure = float(means[-2]), float(means[-1])
        self.outcome_deviation = float(deviations[-2])
        with np.errstate(all="ignore"):  # how far the rows that vary most lie from the mean
            fourth = join(total["fourth_moments"], sites).astype(np.float64) / self.used
            self.reaches = np.fmax(np.sqrt(fourth) / self.deviations, self.deviations)
        self._categories = (
            join(total["categories"], sites).astype(float) if "categories" in total else ()
        )

    def problems(self) -> list[str]:
        """Those of the whole cohort or, failing any, those of its columns."""
        return list(self._whole_problems()) or list(self._category_problems()) or list(self._flat())

    def _whole_problems(self) -> Iterator[str]:
        likelihood, section = self._likelihood, self._likelihood.terms.method
        label, names = likelihood.data.label, likelihood.formula.names
        if self.used <= (1 if likelihood.terms.options.ridge else len(names) + 1):
            gaps = {name: cells[0] + cells[1] for name, cells in self._cells.items()}
            worst = max(gaps, key=gaps.__getitem__)
            cause = f", and {worst!r} has none in {gaps[worst]:,}" if gaps[worst] else ""
            yield (
                f"{self.used:,} of {self.rows:,} rows have every value{cause}, which is too few "
                f"for {len(names)} terms; choose fewer with {section}.columns"
            )
        elif self._impossible:
            yield (
                f"{label!r} is negative in {self._impossible:,} rows, which a count cannot be; "
                f"correct them, or change {section}.family"
            )
        elif lacks := likelihood.one_sided(self.used, self.outcomes):
            yield (
                f"the {self.used:,} rows that have every value have {lacks} in {label!r}, so "
                "nothing can be estimated; check data.label and data.classes"
            )
        elif self.outcome_deviation == 0 and likelihood.least_dispersion == 0:
            yield f"{label!r} is {self.outcome:g} in every row; check data.label"
        else:
            offset = likelihood.formula.offset or likelihood.formula.exposure
            spreads = zip([*names, offset], [*self.deviations, self.exposure], strict=True)
            for name in (name for name, spread in spreads if math.isnan(spread)):
                yield f"{name!r} has a value too large to compute with; correct it, or rescale it"

    def _category_problems(self) -> Iterator[str]:
        likelihood, totals = self._likelihood, iter(self._categories)
        section, label = likelihood.terms.method, likelihood.data.label
        for name in likelihood.formula.columns:
            for category in likelihood.data.columns[name].categories or ():
                rows, outcomes = next(totals)
                which = f"the category {category!r} of {name!r}"
                if rows == 0:
                    some = "" if self.used == self.rows else " among those that have every value"
                    yield f"{which} has no rows{some}; remove it from the column's categories"
                elif not likelihood.terms.options.ridge and (
                    lacks := likelihood.one_sided(rows, outcomes)
                ):
                    yield (
                        f"{which} has {lacks} in {label!r}, so its estimate is infinite (perfect "
                        f"separation); merge it with another, leave the column out with "
                        f"{section}.columns, or set {section}.ridge"
                    )

    def _flat(self) -> Iterator[str]:
        formula, section = self._likelihood.formula, self._likelihood.terms.method
        for number in np.flatnonzero(self.deviations == 0):
            name, value = formula.names[number], self.means[number]
            if len(formula.terms[number]) > 1 and value == 0:
                yield f"no row has {name!r}; merge categories, or change {section}.interactions"
            else:
                yield (
                    f"{name!r} is {value:g} in every row that is used, so its effect cannot be "
                    f"estimated; leave it out with {section}.columns"
                )

    def left_out(self) -> str:
        """A sentence on the rows that were not used."""
        exposure = " or has no exposure above 0" if self._likelihood.formula.exposure else ""
        return (
            f"{self.rows - self.used:,} of {self.rows:,} rows were left out, because each lacks a "
            f"value{exposure} (a complete-case analysis)."
        )

    def treatment(self) -> list[Result]:
        """For the report."""
        used = self.left_out() if self.used < self.rows else f"All {self.rows:,} rows were used."
        paragraphs = [f"{used} Nothing was imputed, held to its range, or held out."]
        return [Section("What was done to the rows", paragraphs), *cells_table(self._cells)]
