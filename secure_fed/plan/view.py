"""How a study's `formula`, `where` and `weights` make an analysis's table from a site's file.

`study/view_compiler.py` builds the view, the plan stores it, and `learning/analysis_rows.py`
applies it to rows. An analysis then treats a derived column like a declared one.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, TypeVar

from msgspec import Struct

from secure_fed.expressions.nodes import Derived, Node
from secure_fed.plan.formula import Formula
from secure_fed.study.keys.data_keys import Column, Data
from secure_fed.study.keys.section import KeySection
from secure_fed.study.keys.spelling import normalise

PROPENSITY = "propensity"  # the field of each step that carries an earlier fit to the sites
TREATMENT_WEIGHT = "(weight)"  # the column that holds the weights from that fit

_NOT_TERMS = ("offset", "exposure", "entry")
_Options = TypeVar("_Options", bound=KeySection)


def nameable_columns(data: Data) -> dict[str, Column]:
    """Return the columns that an expression may name, in the order of rows that are read whole."""
    columns = {name: data.columns[name] for name in sorted(data.columns)}
    for name in data.label_columns:
        if name == data.time:
            columns[name] = Column(range=[0.0, data.time_bins[-1]])
        elif data.label_range:
            columns[name] = Column(range=data.label_range)
        else:
            columns[name] = Column(categories=data.classes)
        columns[name] = columns[name].model_copy(update={"missing": data.missing_in_label(name)})
    return columns


class FormulaOutcome(Struct, frozen=True, omit_defaults=True):
    """The left side of a formula, where that is not the study's own label."""

    label: str
    value: Derived  # for survival, its categories are censoring and the event
    time: str | None = None
    duration: Derived | None = None
    time_bins: tuple[float, ...] = ()


class Propensity(Struct, frozen=True, omit_defaults=True):
    """The earlier logistic regression whose probabilities of treatment give the weights."""

    analysis: str
    formula: Formula
    treatment: Derived
    where: Node | None
    has_site_intercepts: bool
    estimand: Literal["ATE", "ATT", "ATO"]
    stabilised: bool
    limit: float | None


class BalanceColumns(Struct, frozen=True):
    """The variables of the table of standardised differences, and the treatment that it is by."""

    treatment: str
    arms: Derived
    covariates: dict[str, Derived]


class AnalysisView(Struct, frozen=True, omit_defaults=True):
    """An analysis's cohort, columns, outcome and weights.

    Attributes:
        where: The condition that a row must meet.
        kept: The study's columns that the analysis's table has.
        derived: Its further columns. One with the name of a study's column takes its place.
        outcome: The outcome, or None for the study's own.
        formula: The right side of the formula, if the study has one. The method sets its link.
        references: The reference category of each of the formula's categorical columns.
        weights: The column of each row's weight.
        propensity: The fit from which those weights come, if they come from one.
        balance: What is compared before and after weighting.
        written: The text of `where` and of `formula`, each on one line.
    """

    where: Node | None = None
    kept: tuple[str, ...] = ()
    derived: dict[str, Derived] = {}
    outcome: FormulaOutcome | None = None
    formula: Formula | None = None
    references: dict[str, str] = {}
    weights: str | None = None
    propensity: Propensity | None = None
    balance: BalanceColumns | None = None
    written: dict[str, str] = {}

    def described(self) -> Iterator[str]:
        """Yield a sentence for each of `where` and `formula` that the study has."""
        if self.where:
            yield (
                f"Only the rows that meet this condition are used: {self.written['where']}. A row "
                "for which a gap leaves that unknown is not."
            )
        if self.formula:
            yield f"The formula is: {self.written['formula']}."

    @property
    def inputs(self) -> dict[str, str]:
        """Return the use of each of the study's columns that an expression reads."""
        outcome, earlier = self.outcome, self.propensity
        compared = [self.balance.arms, *self.balance.covariates.values()] if self.balance else []
        derived = {name: own for name, own in self.derived.items() if name != self.weights}
        uses: list[tuple[str, Iterable[Derived | Node | None]]] = [
            ("chooses the rows", [self.where, earlier.where if earlier else None]),
            ("is compared between the arms", compared),
            ("gives the weights", [self.derived.get(self.weights or "")]),
            ("input", derived.values()),
            ("outcome", [outcome.value, outcome.duration] if outcome else []),
        ]
        nodes = [(use, e if isinstance(e, Node) else e.node) for use, own in uses for e in own if e]
        found = dict.fromkeys(earlier.formula.inputs if earlier else (), "gives the weights")
        return found | {name: use for use, node in nodes for name in node.columns}

    def options_of(self, options: _Options) -> _Options:
        """Return a regression's section with the formula's columns and reference categories."""
        if "reference" not in type(options).model_fields:
            return options
        if self.formula is None:  # the weights are no term
            keys = options.model_dump()
            apart = {normalise(n) for n in (self.weights, *map(keys.get, _NOT_TERMS)) if n}
            columns = keys["columns"] or [n for n in self.kept if normalise(n) not in apart]
            return options.model_copy(update={"columns": columns}) if self.weights else options
        chosen = {"columns": self.formula.variables, "reference": self.references}
        return options.model_copy(update=chosen)

    def data_of(self, study: Data) -> Data:
        """Return the `[data]` section of the analysis's table, given the study's."""
        columns = {name: own for name, own in study.columns.items() if name in self.kept}
        columns |= {name: own.declared() for name, own in self.derived.items()}
        if self.formula:  # a plan's keys lose their order when it is stored
            columns = {name: columns[name] for name in (*self.formula.variables, *columns)}
        if self.propensity:
            columns[TREATMENT_WEIGHT] = Column(range=[0.0, 10.0])
        if (outcome := self.outcome) is None:
            return study.model_copy(update={"columns": columns})
        value = outcome.value
        task = "survival" if outcome.time else "regression" if value.range else "classification"
        return study.model_copy(
            update={
                "columns": columns,
                "task": task,
                "label": outcome.label,
                "classes": list(value.categories),
                "label_range": value.range and list(value.range),
                "time": outcome.time,
                "time_bins": list(outcome.time_bins),
                "prevalence": None,
                "label_missing": {},
                **{key: [] for key in ("labels", "positive", "competing")},
            }
        )
