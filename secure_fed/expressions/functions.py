"""The functions that an expression may call. Each builds nodes, and reads no data."""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial, reduce

from secure_fed.expressions import splines
from secure_fed.expressions.bounds import Interval, bounds_of, usual_range
from secure_fed.expressions.nodes import MISSING, UNDEFINED, ExpressionError, constant
from secure_fed.expressions.values import (
    Basis,
    Operand,
    Value,
    apply,
    as_condition,
    as_number,
    label_of,
    number_of,
)
from secure_fed.study.keys.data_keys import Column

MAX_LEVELS = 50  # of `cut` and of `C`
MAX_KNOTS = 20
MAX_DEGREE = 5

Columns = Mapping[str, Column]

_DAYS = {"days": 1.0, "weeks": 7.0}


def arithmetic(operation: str, *values: Value) -> Operand:
    """Apply an operation to numbers. A date less a date is a number of days."""
    numbers = list(map(as_number, values))
    node, dates = apply(operation, *(n.node for n in numbers)), [n.kind == "date" for n in numbers]
    if not any(dates) or (operation == "subtract" and all(dates)):
        return Operand(node, "number")
    is_shifted = sum(dates) == 1 and (operation == "add" or (operation == "subtract" and dates[0]))
    if is_shifted or (operation in ("least", "greatest") and all(dates)):
        return Operand(node, "date")
    raise ExpressionError("a date is not an amount; subtract another date from it, to get days")


def _is_category(value: Value) -> bool:
    return isinstance(value, Operand) and value.kind == "category"


def compare(operation: str, left: Value, right: Value) -> Operand:
    """Return `less`, `at_most` or `equal`."""
    if any(isinstance(each, float) and math.isnan(each) for each in (left, right)):
        raise ExpressionError("nothing can be compared with NA; test for it with is.na(x)")
    if operation == "equal" and (_is_category(left) or _is_category(right)):
        own, other = (left, right) if _is_category(left) else (right, left)
        assert isinstance(own, Operand)
        if isinstance(other, str | float) or (isinstance(other, bool) and not own.truths):
            return Operand(apply("equal", own.node, constant(own.place_of(other))), "condition")
        if isinstance(other, Operand) and other.categories:
            own, other = _with_shared_categories(own, other)
            return Operand(apply("equal", own.node, other.node), "condition")
    if any(isinstance(each, str) for each in (left, right)) and any(
        map(_is_category, (left, right))
    ):
        raise ExpressionError("categories have no order; list those that you mean with %in%")
    first, second = as_number(left), as_number(right)
    if first.kind != second.kind:
        raise ExpressionError('a date is compared with a number; write a date like "2020-12-25"')
    return Operand(apply(operation, first.node, second.node), "condition")


def negated(value: Value) -> Operand:
    """Return the opposite of a condition."""
    return Operand(apply("not", as_condition(value).node), "condition")


def junction(operation: str, values: Sequence[Value]) -> Operand:
    """Return `and` or `or` of some conditions."""
    return Operand(apply(operation, *(as_condition(v).node for v in values)), "condition")


def among(x: Value, values: Value) -> Operand:
    """Return whether a value is listed. As in R and pandas, a missing one is not."""
    if not (listed := _list(values)):
        raise ExpressionError("a list is empty; give its values")
    if isinstance(x, Operand) and x.categories:
        node, numbers = x.node, [float(x.place_of(each)) for each in listed]
    else:
        node, numbers = as_number(x).node, _numbers(listed, "each listed value")
    return Operand(apply("among", node, numbers=sorted(set(numbers))), "condition")


def choose(test: Value, yes: Value, no: Value) -> Operand:
    """Return one of two values. With strings, the result is a category."""
    condition = as_condition(test).node
    if not any(isinstance(each, str) or _is_category(each) for each in (yes, no)):
        first, second = as_number(yes), as_number(no)
        kinds = {each.kind for each in (first, second) if each.node != MISSING} or {"number"}
        if len(kinds) > 1:
            raise ExpressionError("ifelse gives a date or a number; give it two of one kind")
        return Operand(apply("choose", condition, first.node, second.node), kinds.pop())
    first, second = _with_shared_categories(_as_category(yes), _as_category(no))
    node = apply("choose", condition, first.node, second.node)
    return Operand(node, "category", categories=first.categories)


def _as_category(value: Value) -> Operand:
    if isinstance(value, Operand) and value.categories:
        return value
    if isinstance(value, float) and math.isnan(value):
        return Operand(MISSING, "category")
    return Operand(constant(0), "category", categories=(label_of(value),))


def _with_shared_categories(*both: Operand) -> list[Operand]:
    """Give two variables the categories of either, in alphabetical order, as R does."""
    names = tuple(sorted({name for each in both for name in each.categories}, key=_alphabetical))
    found = []
    for each in both:
        pairs = [n for old, name in enumerate(each.categories) for n in (old, names.index(name))]
        node = apply("recode", each.node, numbers=pairs) if pairs else each.node
        found.append(Operand(node, "category", categories=names))
    return found


def _alphabetical(name: str) -> tuple[str, str]:
    return name.casefold(), name


def _list(value: Value) -> list[Value]:
    return value if isinstance(value, list) else [value]


def _numbers(values: Value, what: str, *, may_be_infinite: bool = False) -> list[float]:
    numbers = [number_of(each, what) for each in _list(values)]
    if not all(abs(n) < 1e30 or (may_be_infinite and math.isinf(n)) for n in numbers):
        raise ExpressionError(f"{what} must be finite; give a smaller number")
    return numbers


def _whole(value: Value, what: str, least: int, most: int) -> int:
    if not (least <= (number := number_of(value, what)) <= most and number % 1 == 0):
        raise ExpressionError(f"{what} is {number:g}; give a whole number from {least} to {most}")
    return int(number)


def _range(x: Operand, columns: Columns) -> Interval:
    found = x.node.columns and (bounds_of(x.node, columns) or usual_range(x.node, columns))
    if not found:
        raise ExpressionError(f"{x.described} has no range; give it a column")
    return found


def _log(x: Value, base: Value | None = None) -> Operand:
    natural = arithmetic("log", x)
    return natural if base is None else arithmetic("divide", natural, arithmetic("log", base))


def _round(x: Value, digits: Value = 0.0) -> Operand:
    if not (places := _whole(digits, "digits", -12, 12)):
        return arithmetic("round", x)
    there, back = ("multiply", "divide")[:: 1 if places > 0 else -1]
    unit = 10.0 ** abs(places)
    return arithmetic(back, arithmetic("round", arithmetic(there, x, unit)), unit)


def _extreme(operation: str, x: Value, other: Value, *more: Value) -> Value:
    return reduce(partial(arithmetic, operation), more, arithmetic(operation, x, other))


def _is_missing(x: Value) -> Operand:
    own = x if isinstance(x, Operand) else as_number(x)
    return Operand(apply("is_missing", own.node), "condition")


def _as_amount(x: Value) -> Operand:
    """Return a number. A date becomes the days since 1970, as in R."""
    own = as_number(x)
    return arithmetic("subtract", own, "1970-01-01") if own.kind == "date" else own


def _as_date(x: Value) -> Operand:
    if (own := as_number(x)).kind != "date":
        raise ExpressionError(f"{own.described} is no date; declare the column with dates")
    return own


def _difftime(time1: Value, time2: Value, units: Value = "days") -> Operand:
    if not isinstance(units, str) or units not in _DAYS:
        raise ExpressionError('difftime knows the units "days" and "weeks"; divide for others')
    days = arithmetic("subtract", _as_date(time1), _as_date(time2))
    return days if units == "days" else arithmetic("divide", days, _DAYS[units])


def _scale(x: Value, center: Value = True, scale: Value = True) -> Operand:
    if center is True or scale is True:
        raise ExpressionError(
            "scale would read other rows, for their mean and deviation; write those in, as in "
            "scale(x, 60, 10)"
        )
    return arithmetic("divide", arithmetic("subtract", x, center), scale or 1.0)


def _factor(
    columns: Columns,
    x: Value,
    contrast: Value | None = None,
    levels: Value | None = None,
    ref: Value | None = None,
) -> Operand:
    """Return a category. Its reference is `ref`, that of `Treatment(...)`, or the first level."""
    if isinstance(contrast, list):  # R's factor(x, c(...)), or `Treatment()` with no reference
        contrast, levels = None, contrast or levels
    if levels is not None and not 1 < len(_list(levels)) <= MAX_LEVELS:
        raise ExpressionError(f"levels has {len(_list(levels))} values; give 2 to {MAX_LEVELS}")
    if isinstance(x, Operand) and x.kind == "condition":
        own = Operand(x.node, "category", x.name, ("False", "True"))
    elif isinstance(x, Operand) and x.categories:
        own = x
    else:
        own = _levels_of(as_number(x), levels, columns)
    if levels is not None:
        own = own.keeping(list(dict.fromkeys(map(own.place_of, _list(levels)))))
    chosen = contrast if ref is None else ref
    return own if chosen is None else replace(own, reference=own.categories[own.place_of(chosen)])


def _levels_of(x: Operand, levels: Value | None, columns: Columns) -> Operand:
    if levels is None:
        low, high = _range(x, columns)
        if low % 1 or high % 1 or high - low >= MAX_LEVELS:
            raise ExpressionError(
                f"{x.described} is a number with too many possible values for categories; list "
                "them with levels=[...], or use cut"
            )
        levels = [float(each) for each in range(int(low), int(high) + 1)]
    values = sorted(set(_numbers(levels, "each level")))
    pairs = [each for place, value in enumerate(values) for each in (value, place)]
    node = apply("recode", x.node, numbers=pairs)
    return Operand(node, "category", x.name, tuple(map(label_of, values)))


def _cut(
    x: Value,
    breaks: Value,
    labels: Value | None = None,
    include_lowest: Value = False,
    right: Value = True,
) -> Operand:
    own, ends = as_number(x), _numbers(breaks, "each cut point", may_be_infinite=True)
    if not 2 < len(ends) <= MAX_LEVELS + 1 or ends != sorted(set(ends)):
        raise ExpressionError(
            f"cut needs 3 to {MAX_LEVELS + 1} rising cut points, with both outer ends; write them "
            "as in cut(age, [-Inf, 50, 70, Inf])"
        )
    has_upper, is_closed = (bool(number_of(v, "a switch of cut")) for v in (right, include_lowest))
    closed = (is_closed or not has_upper, is_closed or has_upper)  # the lowest end, and the highest
    node = apply("bin", own.node, numbers=[has_upper, *ends[1:-1]])
    for end, is_in, order in zip((ends[0], ends[-1]), closed, (1, -1), strict=True):
        if math.isfinite(end):
            test = apply("at_most" if is_in else "less", *(constant(end), own.node)[::order])
            node = apply("choose", test, node, UNDEFINED)
    is_day = own.kind == "date" and all(
        1 <= e <= date.max.toordinal() or math.isinf(e) for e in ends
    )
    texts = [
        date.fromordinal(int(end)).isoformat() if is_day and math.isfinite(end) else label_of(end)
        for end in ends
    ]
    names = [
        "(["[closed[0] if place == 0 else not has_upper]
        + f"{low},{high}"
        + ")]"[closed[1] if place == len(ends) - 2 else has_upper]
        for place, (low, high) in enumerate(itertools.pairwise(texts))
    ]
    names = names if labels is None else list(map(label_of, _list(labels)))
    if not len(set(names)) == len(names) == len(ends) - 1:
        raise ExpressionError(f"cut makes {len(ends) - 1} bins; give as many different labels")
    return Operand(node, "category", categories=tuple(names))


def _spline(
    kind: str,
    columns: Columns,
    x: Value,
    df: Value | None = None,
    knots: Value | None = None,
    degree: Value = 3.0,
    boundary_knots: Value | None = None,
    lower_bound: Value | None = None,
    upper_bound: Value | None = None,
) -> Basis:
    own, order = (
        as_number(x),
        _whole(degree, "degree", *((1, MAX_DEGREE) if kind == "bs" else (3, 3))),
    )
    if knots is None and isinstance(df, list):
        df, knots = None, df
    if df is not None or (knots is None and kind != "bs"):
        raise ExpressionError(
            f"{kind} would read other rows, to put its knots at their quantiles; declare the "
            f"knots and no df, as in {kind}(age, knots=[50, 60, 70])"
        )
    points = sorted(_numbers([] if knots is None else knots, "each knot"))
    if kind != "rcs":  # whose outer knots are its boundary
        ends = _numbers(boundary_knots or [*_range(own, columns)], "each boundary knot")
        if len(ends) != 2:
            raise ExpressionError("Boundary.knots needs the two ends; give [low, high]")
        given = zip((lower_bound, upper_bound), ends, strict=True)
        low, high = _numbers([end if bound is None else bound for bound, end in given], "a bound")
        points = [low, *points, high]
    gaps = [after - before for before, after in itertools.pairwise(points)]
    is_counted = 2 + (kind == "rcs") <= len(points) <= MAX_KNOTS + 2
    if not is_counted or min(gaps) <= 1e-6 * max(sum(gaps), 1e-20):
        inside = "at least 3" if kind == "rcs" else f"all between {points[0]:g} and {points[-1]:g}"
        raise ExpressionError(
            f"the knots of {kind} do not fit; give at most {MAX_KNOTS} different ones, {inside}"
        )
    places = range(splines.size_of(kind, order, len(points)))
    return Basis(tuple(apply(kind, own.node, numbers=[n, order, *points]) for n in places))


def _polynomial(x: Value, degree: Value = 1.0, raw: Value = False) -> Basis:
    if raw is not True:
        raise ExpressionError("poly would read other rows, to be orthogonal; add raw=TRUE")
    higher = range(2, _whole(degree, "degree", 1, MAX_DEGREE) + 1)
    return Basis((as_number(x).node, *(arithmetic("power", x, float(n)).node for n in higher)))


def _treatment(reference: Value | None = None) -> Value:
    return [] if reference is None else reference


_BY_NAMES: dict[str, Callable[..., Value]] = {
    "I": lambda x: x,
    "c list": lambda *values: [each for value in values for each in _list(value)],
    "log": _log,
    "log2": lambda x: _log(x, 2.0),
    "log10": lambda x: _log(x, 10.0),
    "log1p": lambda x: _log(arithmetic("add", x, 1.0)),
    "exp": lambda x: arithmetic("exp", x),
    "sqrt": lambda x: arithmetic("sqrt", x),
    "square": lambda x: arithmetic("power", x, 2.0),
    "power pow": lambda x, y: arithmetic("power", x, y),
    "abs": lambda x: arithmetic("abs", x),
    "floor": lambda x: arithmetic("floor", x),
    "ceiling ceil": lambda x: arithmetic("ceil", x),
    "round": _round,
    "pmin minimum min": partial(_extreme, "least"),
    "pmax maximum max": partial(_extreme, "greatest"),
    "clip": lambda x, lower, upper: arithmetic("least", arithmetic("greatest", x, lower), upper),
    "scale": _scale,
    "ifelse if_else where": choose,
    "is.na isna isnan isnull": _is_missing,
    "notna notnull": lambda x: negated(_is_missing(x)),
    "isin": among,
    "between": lambda x, left, right: junction(
        "and", [compare("at_most", left, x), compare("at_most", x, right)]
    ),
    "as.numeric float": _as_amount,
    "as.Date date Timestamp to_datetime": _as_date,
    "difftime": _difftime,
    "C factor as.factor relevel": _factor,
    "Treatment contr.treatment": _treatment,
    "cut": _cut,
    "poly": _polynomial,
    **{kind: partial(_spline, kind) for kind in splines.KINDS},
}
FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
_SYNONYMS = {"bins": "breaks", "base": "reference", "decimals": "digits", "parms": "knots"}


def call(
    name: str, arguments: Sequence[Value], keywords: Mapping[str, Value], columns: Columns
) -> Value:
    """Return what one of `FUNCTIONS` builds from these arguments."""
    signature = inspect.signature(function := FUNCTIONS[name])
    known, given = (
        signature.parameters,
        {k.lower().replace(".", "_"): v for k, v in keywords.items()},
    )
    given = {key if key in known else _SYNONYMS.get(key, key): v for key, v in given.items()}
    try:
        bound = signature.bind(*[columns] * ("columns" in known), *arguments, **given)
    except TypeError:
        takes = ", ".join(each for each in known if each != "columns")
        raise ExpressionError(f"{name} cannot take these arguments; give it {takes}") from None
    return function(*bound.args, **bound.kwargs)
