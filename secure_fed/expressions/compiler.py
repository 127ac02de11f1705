"""Turn a parsed expression into nodes. Whatever is not listed here is refused."""

import ast
import difflib
import itertools
import math
from collections.abc import Iterable, Sequence

from secure_fed.expressions import functions
from secure_fed.expressions.functions import FUNCTIONS, Columns, arithmetic, compare, negated
from secure_fed.expressions.nodes import ExpressionError, Node
from secure_fed.expressions.syntax import Parsed, Token, tokens_of
from secure_fed.expressions.values import Basis, Operand, Value, as_condition, number_of
from secure_fed.study.keys.spelling import listing, normalise

MAX_HEIGHT = 100  # operations that are applied to one another's results
MAX_NODES = 500  # of one expression
MAX_SEQUENCE = 1000  # numbers in a range such as 1:5

_ARITHMETIC: dict[type[ast.operator], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.Mod: "remainder",
}
_CONSTANTS: dict[str, Value] = {"TRUE": True, "True": True, "FALSE": False, "False": False}
_CONSTANTS |= {"NA": math.nan, "nan": math.nan, "None": math.nan, "Inf": math.inf, "inf": math.inf}
_CONSTANTS |= {"Treatment": [], "contr.treatment": []}
_MODULES = ("np.", "numpy.", "pd.", "math.")
_METHODS = ("isna", "notna", "isnull", "notnull", "isin", "between", "clip", "abs", "round")
_OF_MANY_ROWS = {
    "mean",
    "median",
    "sum",
    "sd",
    "std",
    "var",
    "quantile",
    "percentile",
    "min",
    "max",
}
_OF_MANY_ROWS |= {
    "center",
    "standardize",
    "zscore",
    "rank",
    "order",
    "sort",
    "qcut",
    "ntile",
    "ave",
}
_OF_MANY_ROWS |= {"lag", "lead", "shift", "diff", "cumsum", "rev", "duplicated", "unique", "len"}
_OF_MANY_ROWS |= {"length", "nrow", "row_number", "sample", "any", "all", "head", "tail", "table"}
_ONE_ROW = "an expression sees one row alone, so write the number in, as in I(age - 60)"


class Compiler:
    """Compiles the parts of one expression, given the columns that it may name."""

    def __init__(self, tokens: Sequence[Token], columns: Columns) -> None:
        self.parsed, self._columns = Parsed(tokens), columns

    def value(self, tree: ast.expr | None = None, height: int = 0) -> Value:
        """Return the value of a part of the expression or, by default, of all of it."""
        if height > MAX_HEIGHT:
            raise ExpressionError(f"it is nested too deep; chain at most {MAX_HEIGHT} operations")
        found = self._value(tree or self.parsed.tree, height + 1)
        nodes = found.columns if isinstance(found, Basis) else ()
        for node in [found.node] if isinstance(found, Operand) else nodes:
            _check_size(node)
        return found

    def call_of(self, name: str) -> ast.Call | None:
        """Return the whole expression if it is a call of the function of this name."""
        match tree := self.parsed.tree:
            case ast.Call(func=ast.Name(id=own)) if self.parsed.token(own).text == name:
                return tree
        return None

    def keywords(self, call: ast.Call, height: int = 0) -> dict[str, Value]:
        """Return the values of a call's named arguments."""
        names = [self.parsed.token(each.arg).text for each in call.keywords if each.arg]
        if len(set(names)) < len(call.keywords):
            raise ExpressionError("an argument is given twice, or with **; name each one once")
        return {n: self.value(k.value, height) for n, k in zip(names, call.keywords, strict=True)}

    def _value(self, tree: ast.expr, height: int) -> Value:
        def of(*parts: ast.expr) -> list[Value]:
            return [self.value(part, height) for part in parts]

        match tree:
            case ast.Name(id=placeholder):
                return self._atom(self.parsed.token(placeholder))
            case ast.List(elts=parts) | ast.Tuple(elts=parts):
                return of(*parts)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return negated(*of(operand))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                (own,), factor = of(operand), -1.0 if isinstance(sign, ast.USub) else 1.0
                return factor * own if type(own) is float else arithmetic("multiply", factor, own)
            case ast.BinOp(left=left, op=ast.MatMult(), right=right):  # R's 1:5
                return _sequence(*of(left, right))
            case ast.BinOp(left=left, op=ast.FloorDiv(), right=right):
                return arithmetic("floor", arithmetic("divide", *of(left, right)))
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _ARITHMETIC:
                return arithmetic(_ARITHMETIC[type(operator)], *of(left, right))
            case ast.BoolOp(op=junction, values=parts):
                return functions.junction(type(junction).__name__.lower(), of(*parts))
            case ast.Compare(left=first, ops=relations, comparators=others):
                pairs = zip(relations, itertools.pairwise(of(first, *others)), strict=True)
                found: list[Value] = [_related(relation, *both) for relation, both in pairs]
                return functions.junction("and", found) if len(found) > 1 else found[0]
            case ast.IfExp(test=test, body=yes, orelse=no):
                return functions.choose(*of(test, yes, no))
            case ast.Attribute(value=own, attr=name) if self._name(name) in ("days", "dt.days"):
                return of(own)[0]
            case ast.Call(func=ast.Attribute(value=own, attr=name), args=parts):
                return self._call(self._name(name), of(own, *parts), self.keywords(tree, height))
            case ast.Call(func=ast.Name(id=name), args=parts):
                own_name, _, method = self._name(name).rpartition(".")
                if method in _METHODS and (column := self._column(own_name)):
                    return self._call(method, [column, *of(*parts)], self.keywords(tree, height))
                self._check_function(self._name(name), len(parts))
                return self._call(self._name(name), of(*parts), self.keywords(tree, height))
            case ast.Subscript():
                raise ExpressionError(f"[...] after a value would pick other rows; {_ONE_ROW}")
        raise ExpressionError(
            f"{self.parsed.text[:60]!r} has syntax that is not allowed; use columns, values, "
            "operators and the listed functions"
        )

    def _name(self, placeholder: str) -> str:
        """Return a name without any module before it, as in `np.log`."""
        text = self.parsed.token(placeholder).text
        return next((text.removeprefix(each) for each in _MODULES if text.startswith(each)), text)

    def _column(self, name: str) -> Operand | None:
        found = (each for each in self._columns if normalise(each) == normalise(name))
        if (own := name if name in self._columns else next(found, None)) is None:
            return None
        column, node = self._columns[own], Node("column", column=own)
        if column.categories:
            return Operand(node, "category", own, tuple(column.categories))
        if column.dates:
            return Operand(node, "date", own)
        return Operand(node, "number", own, is_flag=column.range == [0, 1])

    def _named(self, name: str) -> Operand:
        if (column := self._column(name)) is None:
            fix = _closest(name, self._columns) or f"use one of {listing(list(self._columns))}"
            raise ExpressionError(
                f"{name!r:.60} is not a column of the study; {fix}, or declare it in data.columns, "
                "or put it in quotation marks if it is a category"
            )
        return column

    def _atom(self, token: Token) -> Value:
        if token.kind == "number":
            return float(token.text.removesuffix("L"))
        if token.kind != "name":
            return token.text[1:-1] if token.kind == "text" else self._named(token.text[1:-1])
        bare = token.text.removeprefix("np.").removeprefix("math.")
        if bare in _CONSTANTS and token.text not in self._columns:
            return _CONSTANTS[bare]
        return self._named(token.text)

    def _check_function(self, name: str, arguments: int) -> None:
        last = name.rpartition(".")[2]
        if last in _OF_MANY_ROWS and (name not in FUNCTIONS or arguments < 2):
            raise ExpressionError(f"{last}() would read other rows; {_ONE_ROW}")
        if name not in (*FUNCTIONS, "Q"):
            fix = _closest(name, FUNCTIONS) or (
                "use log, exp, sqrt, abs, round, pmin, pmax, ifelse, is.na, C, cut, bs, ns or "
                "another that the reference on formulas lists"
            )
            raise ExpressionError(f"{name!r:.60} is not a function that a site allows; {fix}")

    def _call(self, name: str, arguments: list[Value], keywords: dict[str, Value]) -> Value:
        self._check_function(name, len(arguments))
        if name != "Q":
            return functions.call(name, arguments, keywords, self._columns)
        if keywords or len(arguments) != 1 or not isinstance(arguments[0], str):
            raise ExpressionError('Q takes the name of a column; write it as in Q("blood group")')
        return self._named(arguments[0])


def _closest(name: str, known: Iterable[str]) -> str | None:
    close = difflib.get_close_matches(name[:100], list(known), n=1, cutoff=0.7)
    return f"write {close[0]!r:.60} if you meant that" if close else None


def _check_size(node: Node) -> None:
    """Count a tree's nodes level by level, since it may be too deep to walk."""
    level, count = [node], 0
    for _ in range(MAX_HEIGHT):
        count += len(level)
        if count > MAX_NODES:
            raise ExpressionError(f"an expression has over {MAX_NODES} operations; shorten it")
        if not (level := [argument for each in level for argument in each.arguments]):
            return
    raise ExpressionError(f"it is nested too deep; chain at most {MAX_HEIGHT} operations")


def _sequence(first: Value, last: Value) -> Value:
    low, high = (number_of(end, "each end of a range such as 1:5") for end in (first, last))
    if not 0 <= high - low < MAX_SEQUENCE:
        raise ExpressionError(f"a range must rise, by under {MAX_SEQUENCE:,}; compare with < and >")
    return [low + step for step in range(int(high - low) + 1)]


def _related(relation: ast.cmpop, left: Value, right: Value) -> Operand:
    match relation:
        case ast.Lt() | ast.LtE():
            return compare("less" if isinstance(relation, ast.Lt) else "at_most", left, right)
        case ast.Gt() | ast.GtE():
            return compare("less" if isinstance(relation, ast.Gt) else "at_most", right, left)
        case ast.In() | ast.NotIn():
            found = functions.among(left, right)
        case _:
            found = compare("equal", left, right)
    return negated(found) if isinstance(relation, ast.NotIn | ast.NotEq) else found


def condition_of(text: str, columns: Columns) -> Node:
    """Compile a `where`. Raise `ExpressionError` unless it is a condition on a row."""
    node = as_condition(Compiler(tokens_of(text), columns).value()).node
    if not node.columns:
        raise ExpressionError("it names no column; give a condition such as age >= 18")
    return node
