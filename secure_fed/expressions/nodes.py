"""A compiled expression, as plain data."""

from collections.abc import Iterator
from datetime import date

from msgspec import Struct

from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Column


class ExpressionError(InputError):
    """An expression is refused. The message gives the cause and the fix, but not the key."""


class Node(Struct, frozen=True, omit_defaults=True):
    """One operation and what it is applied to.

    Every value is a number: a date is its day, a category its place, a condition 0 or 1, and a
    missing value NaN.

    Attributes:
        operation: `column`, `constant`, or a name in `operations.OPERATIONS`.
        arguments: The values that it takes from the same row.
        numbers: Its constants, such as a spline's knots. A `constant` with none is missing.
        column: The name of the column that a `column` reads.
    """

    operation: str
    arguments: tuple["Node", ...] = ()
    numbers: tuple[float, ...] = ()
    column: str = ""

    def walk(self) -> Iterator["Node"]:
        """Yield every node of the tree, each after its arguments."""
        for argument in self.arguments:
            yield from argument.walk()
        yield self

    @property
    def columns(self) -> list[str]:
        """The columns that the tree reads, in name order."""
        return sorted({node.column for node in self.walk() if node.operation == "column"})

    @property
    def conjuncts(self) -> list["Node"]:
        """The conditions that must all hold for this one to hold."""
        if self.operation != "and":
            return [self]
        return [each for argument in self.arguments for each in argument.conjuncts]


MISSING = Node("constant")
UNDEFINED = Node("undefined")  # it is missing too, but not because the study asked for that


def constant(value: float) -> Node:
    """Return the node of a number."""
    return Node("constant", numbers=(value + 0.0,))


class Derived(Struct, frozen=True, omit_defaults=True):
    """A column that is computed from a row's own values.

    Attributes:
        node: How it is computed.
        range: For a number or a date, the bounds that follow from the declared ranges.
        categories: For categories, their names.
        is_date: Whether a number is a day.
        basis: For one column of a spline or a polynomial, the name that all of its columns share.
    """

    node: Node
    range: tuple[float, float] | None = None
    categories: tuple[str, ...] = ()
    is_date: bool = False
    basis: str = ""

    def declared(self) -> Column:
        """Return the entry of `data.columns` that such a column would have."""
        if self.range is None:
            return Column(categories=list(self.categories))
        if self.is_date:
            return Column(dates=[date.fromordinal(round(day)) for day in self.range])
        return Column(range=list(self.range))
