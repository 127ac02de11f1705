"""The kinds of value that an expression can have, and the conversions between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal

from secure_fed.expressions.nodes import MISSING, ExpressionError, Node, constant
from secure_fed.expressions.operations import evaluate
from secure_fed.study.keys.spelling import category_key, host_of, listing, normalise

_NO, _YES = ("0", "no", "n", "false"), ("1", "yes", "y", "true")


@dataclass(frozen=True)
class Operand:
    """A value that may differ between rows. `name` is what messages call it."""

    node: Node
    kind: Literal["number", "condition", "date", "category"]
    name: str = ""
    categories: tuple[str, ...] = ()
    reference: str | None = None
    is_flag: bool = False  # whether it is a number that is declared from 0 to 1

    @property
    def described(self) -> str:
        return f"{self.name!r:.60}" if self.name else f"a {self.kind}"

    def place_of(self, category: "Value") -> int:
        """Return a category's place. It may be written as a string, a number or a truth value."""
        text = label_of(category)
        for key in (category_key, normalise):
            for place, each in enumerate(self.categories):
                if key(text) in (key(each), key(host_of(each))):
                    return place
        raise ExpressionError(
            f"{self.described} has no category {text!r:.60}; use one of {listing(self.categories)}"
        )

    def keeping(self, places: Sequence[int]) -> "Operand":
        """Return it with these categories, in this order. Any other becomes missing."""
        if list(places) == list(range(len(self.categories))):
            return self
        pairs = tuple(float(each) for new, old in enumerate(places) for each in (old, new))
        kept = tuple(self.categories[place] for place in places)
        return replace(self, node=Node("recode", (self.node,), pairs), categories=kept)

    @property
    def truths(self) -> list[bool] | None:
        """What each category says, if they are all words for yes or for no."""
        words = [normalise(host_of(each)) for each in self.categories]
        return [word in _YES for word in words] if set(words) <= {*_NO, *_YES} else None


@dataclass(frozen=True)
class Basis:
    """The columns of a spline or a polynomial."""

    columns: tuple[Node, ...]


Value = Operand | Basis | float | bool | str | list["Value"]


def apply(operation: str, *arguments: Node, numbers: Sequence[float] = ()) -> Node:
    """Return the node of an operation, or its result if no argument reads a row."""
    node = Node(operation, arguments, tuple(each + 0.0 for each in numbers))
    if any(each.operation not in ("constant", "undefined") for each in arguments):
        return node
    # The last digits of a logarithm differ between machines, and a plan's digest covers them.
    value = float(evaluate(node, {}))
    is_rough = operation in ("log", "exp", "power")
    return MISSING if math.isnan(value) else constant(float(f"{value:.12g}") if is_rough else value)


def label_of(value: Value) -> str:
    """Return the name of a category, as it was written."""
    if isinstance(value, str | bool):
        return str(value)
    if isinstance(value, float):
        return f"{value:.12g}".replace("inf", "Inf")
    raise ExpressionError('a category is needed; write it in quotation marks, as in "F"')


def number_of(value: Value, what: str) -> float:
    """Return a number that must be written out, such as a knot. It may be infinite."""
    if isinstance(value, float | bool) and not math.isnan(value):
        return float(value)
    if isinstance(value, str):
        return day_of(value)
    if isinstance(value, Operand) and value.node.operation == "constant" and value.node.numbers:
        return value.node.numbers[0]
    raise ExpressionError(f"{what} must be the same for every row; write it as a number")


def day_of(text: str) -> float:
    """Return the day number of a date that is written as in 2020-12-25."""
    try:
        return float(date.fromisoformat(text.strip()).toordinal())
    except ValueError:
        raise ExpressionError(
            f'{text!r:.60} is no number or date; write a date like "2020-12-25", and a number or '
            "a column's name without quotation marks"
        ) from None


def as_number(value: Value) -> Operand:
    """Return a number or a date. A condition is 0 or 1, and a category its numeric name."""
    if isinstance(value, Basis):
        raise ExpressionError("a spline is not one value; give it as a term of its own")
    if isinstance(value, list):
        raise ExpressionError("a list is not one value; test for its members with %in%")
    if isinstance(value, str):
        return Operand(constant(day_of(value)), "date")
    if not isinstance(value, Operand):
        if math.isinf(value):
            raise ExpressionError("Inf is only for the ends of cut; give a finite number")
        return Operand(MISSING if math.isnan(value) else constant(float(value)), "number")
    if value.kind != "category":
        return replace(value, kind="number") if value.kind == "condition" else value
    try:
        numbers = [float(each) for each in value.truths or map(normalise, value.categories)]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise ExpressionError(
            f"{value.described} has categories, which are not numbers; compare it with == or "
            f"%in% to some of {listing(value.categories, 6)}"
        )
    pairs = [each for pair in enumerate(numbers) for each in pair]
    node = apply("recode", value.node, numbers=pairs)
    return Operand(node, "number", value.name, is_flag=set(numbers) <= {0, 1})


def as_condition(value: Value) -> Operand:
    """Return a condition. A column of 0 and 1, or of yes and no, is one as it stands."""
    if isinstance(value, Operand) and value.kind == "condition":
        return value
    if isinstance(value, bool):
        return Operand(constant(float(value)), "condition")
    if isinstance(value, Operand) and (value.is_flag or (value.categories and value.truths)):
        node = apply("recode", as_number(value).node, numbers=(0, 0, 1, 1))
        return Operand(node, "condition", value.name)
    what, example = "a value", "> 0"
    if isinstance(value, Operand):
        what = value.described
        example = f"== {value.categories[-1]!r:.40}" if value.categories else example
    raise ExpressionError(f"{what} is not true or false; compare it, as in {example}")
