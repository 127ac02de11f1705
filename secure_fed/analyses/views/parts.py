"""The parts of an analysis's expressions that could single out a few patients.

An analysis tests each of its columns, but a column can hide a small cell: the exact total of
`round(x) + 1e-9 * (age == 97) * y` has those patients' `y` in its last digits. So each operation's
result is tested too, and so is the difference of any two that read the same column.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from secure_fed.errors import InputError
from secure_fed.expressions import splines
from secure_fed.expressions.nodes import MISSING, UNDEFINED, Node
from secure_fed.expressions.operations import CONDITIONS

MAX_PARTS = 2000
MAX_PAIRS = 20_000

_SUMS = ("add", "subtract", "multiply", "divide", "choose")  # a large value passes through these
_UNTESTED = ("column", "constant", "undefined", "bin", "recode", *splines.KINDS)


@dataclass(frozen=True)
class ExpressionPart:
    """One node of the expression of the column `owner`."""

    node: Node
    owner: str
    is_condition: bool = False
    is_added: bool = False  # whether an extreme value of it would be one of the whole column


def _inside(node: Node, owner: str, *, is_added: bool) -> Iterator[ExpressionPart]:
    """Yield the parts below a node."""
    is_guard = node.operation == "choose" and node.arguments[-1] == UNDEFINED
    for place, each in enumerate(node.arguments):
        if is_guard and not place:  # the test `undefined` covers it
            continue
        decides = node.operation in ("and", "or", "not") or (node.operation, place) == ("choose", 0)
        is_condition = decides or each.operation in CONDITIONS
        passes = is_added and node.operation in _SUMS and (node.operation, place) != ("divide", 1)
        is_plumbing = each.operation in _UNTESTED or each.arguments[-1] == UNDEFINED
        if each.columns and (is_condition or not is_plumbing):
            yield ExpressionPart(each, owner, is_condition, passes and not is_condition)
        yield from _inside(each, owner, is_added=passes)


def parts_of(columns: Mapping[str, Node], summed: Collection[str] = ()) -> list[ExpressionPart]:
    """Return each distinct part below the expressions of these columns.

    `summed` names the columns whose own values are added up.
    """
    found: dict[Node, ExpressionPart] = {}
    for owner, node in columns.items():
        for part in _inside(node, owner, is_added=owner in summed):
            if part.node not in found or part.is_added:
                found[part.node] = part
    if len(found) > MAX_PARTS:
        raise InputError(f"in formula, the terms have over {MAX_PARTS:,} operations; give fewer")
    return list(found.values())


def pairs_of(columns: Mapping[str, Node]) -> list[tuple[ExpressionPart, ExpressionPart]]:
    """Return the pairs that could differ in a few patients, as `age > 50` and `age >= 50` do."""
    whole = [
        ExpressionPart(node, owner, node.operation in CONDITIONS)
        for owner, node in columns.items()
        if node.operation not in splines.KINDS
    ]
    every = {each.node: each for each in (*parts_of(columns), *whole)}.values()
    reads = {each.node: set(each.node.columns) for each in every}
    found = [
        (a, b)
        for a, b in itertools.combinations(every, 2)
        if reads[a.node] & reads[b.node]
        and (a.owner != b.owner or (a.is_condition and b.is_condition))
    ]
    if len(found) > MAX_PAIRS:
        raise InputError("in formula, too many operations read the same columns; give fewer terms")
    return found


def may_be_undefined(node: Node) -> bool:
    """Return whether a gap in it would be a mistake, where none of its columns has one."""
    return node.operation != "column" and MISSING not in node.walk()
