"""Compile a formula's text into an outcome, derived columns and terms."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from secure_fed.expressions.bounds import bounds_of, ruled_out, usual_range
from secure_fed.expressions.compiler import Compiler
from secure_fed.expressions.model_terms import MAX_VARIABLES, expand, pieces_of
from secure_fed.expressions.nodes import UNDEFINED, Derived, ExpressionError, Node, constant
from secure_fed.expressions.syntax import Token, split, tokens_of, written
from secure_fed.expressions.values import (
    Basis,
    Operand,
    Value,
    apply,
    as_condition,
    as_number,
    number_of,
)
from secure_fed.plan.formula import MAX_TERMS, Factor, Formula, Term
from secure_fed.plan.view import AnalysisView, FormulaOutcome, nameable_columns
from secure_fed.study.keys.data_keys import MAX_TIME_BINS, Data
from secure_fed.study.keys.spelling import normalise

EVERYONE = "all"  # the one group of a table that has none
_TIME_BINS = 10  # of a time for which the study declares none
_NOT_TERMS = {
    "strata": "each site is a stratum already; remove it, or fit each stratum with where",
    "cluster": "errors are clustered by data.patient; remove it, and set errors to robust",
    "frailty": "each site has a baseline of its own already; remove it",
}


@dataclass(frozen=True)
class _Columns:
    """A variable of the formula, as the columns of the analysis's table that it gives."""

    name: str
    columns: dict[str, Derived]
    reference: str | None = None

    def factors(self, *, with_reference: bool) -> list[Factor]:
        if self.reference is None:
            return list(map(Factor, self.columns))
        listed = self.columns[self.name].categories
        return [Factor(self.name, c) for c in listed if with_reference or c != self.reference]


class FormulaCompiler:
    """Compiles one formula. Each method raises `ExpressionError` for what it refuses.

    Args:
        data: The study's `[data]` section.
        where: The analysis's cohort. The categories that it rules out are dropped, as in R.
        needs_bounds: Whether, as under DP, each number must have bounds.

    Attributes:
        first_comparison: Once a formula is compiled, the name and the column of its first variable
            or, for a table, of its groups, if that has two levels.
    """

    def __init__(self, data: Data, where: Node | None, *, needs_bounds: bool = False) -> None:
        self._data, self._where, self._needs_bounds = data, where, needs_bounds
        self._known, self._variables = nameable_columns(data), list[_Columns]()
        self._offset: _Columns | None = None
        self._entry: _Columns | None = None
        self._explained: set[str] = set()  # the study's columns that the outcome reads
        self.first_comparison: tuple[str, Derived] | None = None

    def regression(self, text: str, *, as_amount: bool) -> AnalysisView:
        """Compile `outcome ~ terms`. With `as_amount`, a yes or no outcome is taken as 1 or 0."""
        left, right = _sides(text)
        outcome = self.outcome(left, as_amount=as_amount)
        products = self._products(right)
        terms, sources = self._terms(products)
        used = [self._variables[n] for n in dict.fromkeys(itertools.chain(*products))]
        self._check_apart(outcome, used)
        self._compare(*next(iter(used[0].columns.items())), used[0].reference)
        extra = [each for each in (self._offset, self._entry) if each]
        derived = self._not_plain([*used, *extra])
        offset, entry = (each.name if each else None for each in (self._offset, self._entry))
        formula = Formula(terms, "identity", offset, None, derived, sources, entry=entry)
        references = {each.name: each.reference for each in used if each.reference is not None}
        kept = tuple(sorted(set(self._data.columns) - {outcome and outcome.label}))
        return AnalysisView(self._where, kept, derived, outcome, formula, references)

    def description(self, text: str) -> AnalysisView:
        """Compile `groups ~ variables`, `~ variables | groups` or `~ variables`, for a table."""
        left, right = _sides(text)
        right, *groups = split(right, "|")
        if len(groups) + bool(left) > 1:
            raise ExpressionError("it has several groupings; give one, as in ~ age + sex | arm")
        outcome = FormulaOutcome("", Derived(constant(0), categories=(EVERYONE,)))
        found = self.outcome(left or groups[0], as_amount=False) if left or groups else outcome
        products = self._products(right)
        if self._offset or self._entry or max(map(len, products)) > 1:
            raise ExpressionError("a table has no interactions or offsets; join variables with +")
        used = [self._variables[number] for (number,) in products]
        self._check_apart(found, used)
        derived, names = self._not_plain(used), [name for each in used for name in each.columns]
        formula = Formula(tuple((Factor(name),) for name in names), "identity")
        label = self._data.label or ""
        own = Derived(Node("column", column=label), categories=tuple(self._data.classes))
        if not (found.time if found else self._data.time):
            self._compare(*(found.label, found.value) if found else (label, own))
        return AnalysisView(
            self._where, tuple(sorted({*names} - {*derived})), derived, found, formula
        )

    def _check_apart(self, outcome: FormulaOutcome | None, used: Sequence[_Columns]) -> None:
        names = (outcome.label, outcome.time) if outcome else self._data.label_columns
        for name in (each.name for each in used if each.name in names):
            raise ExpressionError(f"{name!r:.60} is on both sides; remove it from the terms")

    def _compare(self, name: str, column: Derived, reference: str | None = None) -> None:
        if column.categories[1:] == (reference,):
            node = apply("recode", column.node, numbers=(0, 1, 1, 0))
            column = Derived(node, categories=column.categories[::-1])
        if column.range == (0, 1) and not column.basis:
            node = apply("recode", column.node, numbers=(0, 0, 1, 1))
            column = Derived(node, categories=("0", "1"))
        self.first_comparison = (name, column) if len(column.categories) == 2 else None

    def _not_plain(self, variables: Sequence[_Columns]) -> dict[str, Derived]:
        columns = {name: own for each in variables for name, own in each.columns.items()}
        plain = {name: Node("column", column=name) for name in self._data.columns}
        return {
            name: columns[name] for name in sorted(columns) if columns[name].node != plain.get(name)
        }

    # Variables

    def derived(self, value: Operand, name: str, basis: str = "") -> Derived:
        """Return the column of a variable, with the bounds that follow from the declared ranges."""
        if not value.node.columns:
            raise ExpressionError(f"{name!r:.60} is the same in every row; make it of a column")
        if value.categories:
            return Derived(value.node, categories=value.categories)
        bounds = bounds_of(value.node, self._known)
        if bounds is None and self._needs_bounds:
            raise ExpressionError(
                f"{name!r:.60} has no bounds within the declared ranges, and DP needs them; narrow "
                "the range, or hold the value within one, as in log(pmax(x, 0.1))"
            )
        bounds = bounds or usual_range(value.node, self._known)
        if bounds is None or bounds[0] >= bounds[1]:
            raise ExpressionError(
                f"{name!r:.60} does not vary within the declared ranges; correct it, or widen them"
            )
        is_date = value.kind == "date" and 1 <= bounds[0] < bounds[1] - 1 < date.max.toordinal() - 1
        return Derived(value.node, bounds, is_date=is_date, basis=basis)

    def _in_cohort(self, value: Operand, name: str) -> Operand:
        """Drop the categories that `where` rules out."""
        if not value.categories:
            return value
        gone = ruled_out(value.node, self._where, self._known)
        left = [place for place in range(len(value.categories)) if place not in gone]
        if len(left) < 2:
            cause = "where leaves" if gone else "there is"
            raise ExpressionError(f"{cause} no second category of {name!r:.60}; leave it out")
        return value.keeping(left)

    def _columns(self, value: Value, text: str) -> _Columns:
        if isinstance(value, Basis):
            names = {f"{text}[{n}]": node for n, node in enumerate(value.columns, 1)}
            return _Columns(
                text, {n: self.derived(Operand(v, "number"), n, text) for n, v in names.items()}
            )
        own = value if isinstance(value, Operand) else as_number(value)
        # `C(stage)` is called `stage`, unless that would hide the number of the same name.
        is_column = own.node.operation == "column" and own.kind != "condition"
        name = own.name if is_column or (own.categories and own.name) else text
        own = self._in_cohort(own, name)
        if own.reference is not None and own.reference not in own.categories:
            raise ExpressionError(f"where rules out the reference of {name!r:.60}; choose another")
        reference = own.reference if own.reference is not None else next(iter(own.categories), None)
        return _Columns(name, {name: self.derived(own, name)}, reference)

    def _number_of(self, variable: _Columns) -> int:
        """Return a variable's place among the formula's. Two spellings of one are the same."""
        for place, other in enumerate(self._variables):
            is_same = list(other.columns.values()) == list(variable.columns.values())
            if is_same and other.reference == variable.reference:
                return place
            if normalise(other.name) == normalise(variable.name):
                raise ExpressionError(
                    f"it takes {variable.name!r:.60} in two ways; write it alike in every term"
                )
        if len(self._variables) == MAX_VARIABLES:
            raise ExpressionError(f"it has over {MAX_VARIABLES} variables; give fewer")
        self._variables.append(variable)
        return len(self._variables) - 1

    def _placeholder(self, tokens: Sequence[Token]) -> str:
        if len(tokens) > 1 and tokens[0].text in _NOT_TERMS:
            raise ExpressionError(f"{tokens[0].text}() is not a term: {_NOT_TERMS[tokens[0].text]}")
        compiler = Compiler(tokens, self._known)
        if call := compiler.call_of("offset"):
            if self._offset or len(call.args) != 1 or call.keywords:
                raise ExpressionError("it may have one offset, of one value; add them up inside it")
            offset = as_number(compiler.value(call.args[0]))
            self._offset = self._columns(
                offset, compiler.parsed.text[len("offset") :].strip()[1:-1]
            )
            return "1"
        variable = self._columns(compiler.value(), compiler.parsed.text)
        return f"v{self._number_of(variable)}"

    # Terms

    def _products(self, right: Sequence[Token]) -> list[tuple[int, ...]]:
        """Return the variables of each term."""
        skeleton, has_dot = list[str](), False
        for piece in pieces_of(right):
            if piece == ".":
                others = (
                    name for name in sorted(self._data.columns) if name not in self._explained
                )
                named = ([Token("quoted", f"`{name}`", 0, False)] for name in others)
                skeleton.append(f"({' + '.join(map(self._placeholder, named))})")
                has_dot = True
            else:
                skeleton.append(piece if isinstance(piece, str) else self._placeholder(piece))
        products = expand(" ".join(skeleton)) if skeleton else []
        if not products:
            raise ExpressionError("it has no terms; name some after the ~, or write ~ . for all")
        for number, variable in enumerate(self._variables):
            is_unused = not any(number in each for each in products)
            if is_unused and not has_dot and skeleton.count(f"v{number}") == 1:
                raise ExpressionError(
                    f"it removes {variable.name!r:.60}, which is not a term; for a difference, "
                    "write I(a - b)"
                )
        return products

    def _terms(self, products: list[tuple[int, ...]]) -> tuple[tuple[Term, ...], tuple[str, ...]]:
        """Code the terms as R does: a reference is left out if the rest of its term is a term."""
        terms, sources = list[Term](), list[str]()
        for product in products:
            variables = [self._variables[number] for number in product]
            rests = [tuple(n for n in product if n != number) for number in product]
            is_whole = [bool(rest) and rest not in products for rest in rests]
            name = ":".join(each.name for each in variables)
            if all(is_whole) and all(each.reference is not None for each in variables):
                raise ExpressionError(f"{name!r:.60} lacks its main effects; write * in place of :")
            coded = [v.factors(with_reference=w) for v, w in zip(variables, is_whole, strict=True)]
            if len(terms) + (count := math.prod(map(len, coded))) > MAX_TERMS:
                raise ExpressionError(f"the model has over {MAX_TERMS} terms; give fewer")
            terms += [each[::-1] for each in itertools.product(*coded[::-1])]
            sources += [name] * count
        return tuple(terms), tuple(sources)

    # The outcome

    def outcome(self, left: Sequence[Token], *, as_amount: bool) -> FormulaOutcome | None:
        """Compile the left side. Return None if it is the study's own outcome, or is empty."""
        data = self._data
        if not left:
            if data.label is None:
                raise ExpressionError("it has no outcome; name one before the ~")
            return None
        compiler = Compiler(left, self._known)
        if compiler.call_of("Surv"):
            return self._survival(compiler)
        value, text = compiler.value(), compiler.parsed.text
        own = value if isinstance(value, Operand) else as_number(value)
        name, self._explained = own.name or text, set(own.node.columns)
        if (
            as_amount
            and len((own := self._in_cohort(own, name)).categories) == 2
            and not own.truths
        ):
            own = Operand(self._two_levels(own, name).node, "number")
        own = as_number(own) if as_amount else self._two_levels(own, name)
        is_as_declared = not data.time and bool(own.categories) == bool(data.classes)
        if own.node == Node("column", column=data.label or "") and is_as_declared:
            return None
        return FormulaOutcome(name, self.derived(own, name))

    def _two_levels(self, value: Operand, name: str) -> Operand:
        """Return a condition or a flag as two categories. Of any two, the event comes second."""
        if value.kind == "condition" or value.is_flag:
            levels = ("0", "1") if value.is_flag else ("False", "True")
            return Operand(as_condition(value).node, "category", categories=levels)
        value = self._in_cohort(value, name)
        if len(value.categories) != 2:
            return value
        is_label = value.name == self._data.label and not self._data.time
        if value.reference is not None or is_label:
            return value.keeping([1, 0]) if value.reference == value.categories[1] else value
        return value.keeping([1, 0]) if value.truths == [True, False] else value

    def _survival(self, compiler: Compiler) -> FormulaOutcome | None:
        call, data = compiler.call_of("Surv"), self._data
        assert call is not None
        keywords, given = compiler.keywords(call), list(map(compiler.value, call.args))
        given += [keywords.pop(key) for key in ("time", "time2", "event") if key in keywords]
        bins = keywords.pop("bins", None)
        if keywords or len(given) not in (2, 3):
            raise ExpressionError("Surv needs a time and an event; write Surv(time, event)")
        *times, event = given
        *entry, time = map(as_number, times)
        texts = _arguments(compiler.parsed.tokens)
        if any(each.kind == "date" for each in (*entry, time)):
            raise ExpressionError("a time in Surv is a date; subtract the start, as in end - start")
        if entry:
            self._entry = self._columns(entry[0], texts[0])
        is_own_time = time.node == Node("column", column=data.time or "")
        is_label = isinstance(event, Operand) and event.node == Node(
            "column", column=data.label or ""
        )
        if is_label and data.classes and isinstance(event, Operand):
            events = {event.place_of(each) for each in data.positive_classes}
            pairs = [n for place in range(len(data.classes)) for n in (place, place in events)]
            event = Operand(apply("recode", event.node, numbers=pairs), "condition", event.name)
        flag = as_condition(event)
        self._explained = {name for each in (*entry, time, flag) for name in each.node.columns}
        if is_own_time and is_label and bins is None:
            return None
        names = [time.name or texts[len(entry)], flag.name or texts[len(times)]]
        high = (self.derived(time, names[0]).range or (0, 0))[1]
        ends = data.time_bins if is_own_time or not data.time else []
        if bins is not None:
            ends = [
                number_of(each, "each bin's end")
                for each in (bins if isinstance(bins, list) else [bins])
            ]
        ends = ends or [float(f"{high * n / _TIME_BINS:.3g}") for n in range(1, _TIME_BINS + 1)]
        if len(ends) > MAX_TIME_BINS or not all(
            a < b < 1e30 for a, b in itertools.pairwise([0, *ends])
        ):
            raise ExpressionError(
                f"the times of {names[0]!r:.60} have no usable bins; give Surv rising ends "
                "above 0, as in bins=[30, 90, 365]"
            )
        node = apply("choose", apply("at_most", constant(0), time.node), time.node, UNDEFINED)
        levels = Operand(flag.node, "category", categories=("0", "1"))
        duration = Derived(node, (0.0, ends[-1]))
        return FormulaOutcome(
            names[1], self.derived(levels, names[1]), names[0], duration, tuple(ends)
        )


def _sides(text: str) -> tuple[Sequence[Token], Sequence[Token]]:
    if len(sides := split(tokens_of(text), "~")) != 2:
        raise ExpressionError("it needs one ~; write it as in outcome ~ age + sex")
    return sides[0], sides[1]


def _arguments(call: Sequence[Token]) -> list[str]:
    """Return the text of each argument of a call, without any name before it."""
    inner = [each._replace(depth=each.depth - 1) for each in call[2:-1]]
    found = [written(split(argument, "=")[-1]) for argument in split(inner, ",")]
    return [*found, *found[-1:] * 2]


def is_amount(text: str, data: Data) -> bool | None:
    """Return whether a formula's outcome is a number, or None if it is the study's or is wrong."""
    try:
        outcome = FormulaCompiler(data, None).outcome(_sides(text)[0], as_amount=False)
    except ExpressionError:
        return None
    return outcome.value.range is not None if outcome else None
