"""The cells over which each analysis releases sums, worked out from the plans alone."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from secure_fed.analyses.composite.parts import RowPart
from secure_fed.analyses.cox import curve_groups
from secure_fed.expressions.nodes import Derived, Node, constant
from secure_fed.plan.members import Member
from secure_fed.plan.plan import Plan
from secure_fed.plan.view import TREATMENT_WEIGHT, AnalysisView, nameable_columns
from secure_fed.study.keys.spelling import normalise

_MOST_VARIABLES, _MOST_CELLS = 3, 4096  # of one table

Kind = Literal["categories", "presence", "not zero"]


@dataclass(frozen=True, eq=False)
class Division:
    """One way to divide the rows. The `Catalogue` makes each once, so they compare by identity.

    Attributes:
        number: Its place in the catalogue.
        node: The value that it divides them by.
        kind: `categories` has a level for each, and a last one for any other value or none.
            `presence` has the rows with a value, and the rest. `not zero` has only the rows whose
            value is not 0, since those alone add to a number's total.
        levels: Words for each level, which complete "the patients have …".
        recoded: The level of each category, if several count as one.
        by_patient: Whether a row has the highest level of any row of the same patient.
    """

    number: int
    node: Node
    kind: Kind
    levels: tuple[str, ...]
    recoded: tuple[int, ...] = ()
    by_patient: bool = False


Divisions = tuple[Division, ...]
Cell = tuple[tuple[Division, int], ...]  # the level of each variable, in the catalogue's order


class SummedTable(NamedTuple):
    """The sums of one analysis over each cell of a table, among the rows that play some `parts`.

    With `hides`, a small level of the first variable is left out, with a large one to cover it.
    """

    variables: Divisions
    parts: RowPart
    hides: bool = False


class Twin(NamedTuple):
    """Two analyses' numbers, which must be alike in every row or differ in enough of them."""

    places: tuple[int, int]
    names: tuple[str, str]
    nodes: tuple[Node, Node]


def _in_order(variables: Sequence[Division]) -> Divisions:
    return tuple(sorted(set(variables), key=lambda variable: variable.number))


def _is_testable(variables: Divisions) -> bool:
    size = math.prod(len(variable.levels) for variable in variables)
    return len(set(variables)) == len(variables) <= _MOST_VARIABLES and size <= _MOST_CELLS


def column_of(plan: Plan, name: str) -> Derived:
    """Return how a column of an analysis's table is computed from the study's own."""
    if plan.view and name in plan.view.derived:
        return plan.view.derived[name]
    column, node = nameable_columns(plan.source)[name], Node("column", column=name)
    ends = (column.range[0], column.range[1]) if column.range else None
    return Derived(node, ends, tuple(column.categories or ()))


class Catalogue:
    """Numbers every cell that the step `overlaps` may be asked about. 0 stands for all rows.

    Attributes:
        released: What each analysis sums.
        cells: The number of each cell of those tables, and of the tables that cross two analyses'
            ways of dividing the same column.
        twins: The number of the cell of the rows in which each `Twin` differs.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self._variables: dict[object, Division] = {}
        plans = [member.plan for member in members]
        self.released = [[r for r in self._sums(p) if _is_testable(r.variables)] for p in plans]
        self.cells: dict[Cell, int] = {(): 0}
        for table in self.tables(range(len(members))):
            for size in range(1, len(table) + 1):
                for some in itertools.combinations(table, size):
                    for levels in itertools.product(*(range(len(v.levels)) for v in some)):
                        self.cells.setdefault(
                            tuple(zip(some, levels, strict=True)), len(self.cells)
                        )
        self.twins = {twin: number for number, twin in enumerate(_twins(plans), len(self.cells))}
        self.size = len(self.cells) + len(self.twins)

    def tables(self, places: Sequence[int], *, only_crossed: bool = False) -> list[Divisions]:
        """Return the tables of the analyses at these places, and then the crossed ones."""
        own = [_in_order(each.variables) for n in places for each in self.released[n]]
        users: dict[Division, set[int]] = {}
        for place in places:
            for variable in (v for each in self.released[place] for v in each.variables):
                users.setdefault(variable, set()).add(place)
        readers: dict[str, list[Division]] = {}
        for variable in (each for each in _in_order(list(users)) if each.kind == "categories"):
            for column in variable.node.columns:
                readers.setdefault(column, []).append(variable)
        pairs = (pair for same in readers.values() for pair in itertools.combinations(same, 2))
        crossed = [p for p in pairs if len(users[p[0]] | users[p[1]]) > 1 and _is_testable(p)]
        return list(dict.fromkeys(filter(None, [*own * (not only_crossed), *crossed])))

    def _variable(
        self,
        node: Node,
        kind: Kind,
        levels: Sequence[str],
        recoded: tuple[int, ...] = (),
        *,
        by_patient: bool = False,
    ) -> Division:
        new = Division(len(self._variables), node, kind, tuple(levels), recoded, by_patient)
        return self._variables.setdefault((node, kind, len(levels), recoded, by_patient), new)

    def _of(self, name: str, column: Derived, *, by_patient: bool = False) -> Division:
        """Return a column's categories or, for a number, the rows that add to its total."""
        is_flag = column.range == (0, 1) and not column.basis
        if not (categories := ("0", "1") if is_flag else column.categories):
            return self._variable(column.node, "not zero", [f"a value of {name!r} other than 0"])
        levels = [*(f"{name} = {each}" for each in categories), f"no value of {name!r}"]
        return self._variable(column.node, "categories", levels, by_patient=by_patient)

    def _outcome(self, plan: Plan) -> Division | None:
        data, outcome = plan.data, plan.view and plan.view.outcome
        if not data.label:
            return None
        column = outcome.value if outcome else column_of(plan, data.label)
        is_joined = bool(data.patient and (data.time or plan.formula is None))
        if outcome or not data.time:
            return self._of(data.label, column, by_patient=is_joined and len(data.classes) == 2)
        ways = {normalise(c): 1 for c in data.competing}
        ways |= {normalise(c): 1 + bool(data.competing) for c in data.positive_classes}
        recoded = tuple(ways.get(normalise(each), 0) for each in data.classes)
        if recoded == (0, 1):
            return self._of(data.label, column, by_patient=is_joined)
        levels = ["no event", *["a competing event"] * bool(data.competing), "the event"]
        levels.append(f"no value of {data.label!r}")
        return self._variable(column.node, "categories", levels, recoded, by_patient=is_joined)

    def _described(self, name: str, column: Derived) -> Iterator[Division]:
        """Yield what a table of counts and means tells apart, for one of its columns."""
        yield (own := self._of(name, column))
        if own.kind == "not zero":
            levels = f"a value of {name!r}", f"no value of {name!r}"
            yield self._variable(column.node, "presence", levels)

    def _sums(self, plan: Plan) -> Iterator[SummedTable]:
        view, outcome = plan.view or AnalysisView(), self._outcome(plan)
        is_by_row = plan.method == "glm" or getattr(plan.options, "repeats", "") == "separate"
        used = RowPart.USED | RowPart.LATER_VISIT if is_by_row else RowPart.USED
        groups = (outcome,) if outcome and outcome.kind == "categories" else ()
        yield SummedTable((), used)
        yield from [SummedTable((outcome,), used, hides=plan.formula is None)] if outcome else ()
        if plan.formula is None:
            for name in sorted(set(plan.data.columns) - {TREATMENT_WEIGHT}):
                for each in self._described(name, column_of(plan, name)):
                    yield from (SummedTable((each, *by), used, True) for by in {(): 0, groups: 0})
        else:
            products = (tuple(factor.column for factor in term) for term in plan.formula.terms)
            is_pooled = getattr(plan.options, "sites", "") == "ignored"
            for names in dict.fromkeys(products):
                own = tuple(self._of(name, column_of(plan, name)) for name in names)
                yield SummedTable(own, used)
                # A gradient is of one site's baseline each, and so gives no count of events.
                yield from [SummedTable((*own, *groups), used)] * is_pooled
        if plan.data.time and plan.formula:
            columns = [own[0].column for own in curve_groups(plan)]
            for by in [(), *((self._of(name, column_of(plan, name)),) for name in columns)]:
                yield from (
                    SummedTable(own, used | RowPart.IN_CURVES) for own in (by, (*by, *groups))
                )
        if balance := view.balance:
            arms = self._of(balance.treatment, balance.arms)
            for name, column in balance.covariates.items():
                own = (self._of(name, column),)
                yield from (SummedTable(each, used, True) for each in (own, (*own, arms)))


def _numbers(plan: Plan) -> dict[Node, str]:
    """Return the numbers that an analysis sums, apart from its weights, with words for each."""
    view, names = (
        plan.view or AnalysisView(),
        plan.formula.columns if plan.formula else plan.data.columns,
    )
    columns = {n: column_of(plan, n) for n in sorted(names) if n not in (view.weights, "")}
    if view.outcome:
        columns[view.outcome.label] = view.outcome.value
        columns |= {view.outcome.time or "": view.outcome.duration} if view.outcome.duration else {}
    else:
        columns |= {name: column_of(plan, name) for name in plan.data.label_columns}
    return {own.node: repr(name) for name, own in columns.items() if not own.categories}


def _weights(plan: Plan) -> Node | None:
    """Return each row's weight, or None if an earlier fit gives it."""
    if plan.view is None or plan.view.weights is None:
        return constant(1)
    return None if plan.view.propensity else plan.view.derived[plan.view.weights].node


def _twins(plans: Sequence[Plan]) -> Iterator[Twin]:
    numbers = [_numbers(plan) for plan in plans]
    for places in itertools.combinations(range(len(plans)), 2):
        first, second = (numbers[place] for place in places)
        read = {node: set(node.columns) for node in (*first, *second)}
        for one, other in itertools.product(first, second):
            is_in_both = one in second and other in first  # then each analysis tests the pair
            if read[one] & read[other] and not is_in_both:
                yield Twin(places, (first[one], second[other]), (one, other))
        own, others = (_weights(plans[place]) for place in places)
        if own and others and own != others:
            yield Twin(places, ("weight", "weight"), (own, others))
