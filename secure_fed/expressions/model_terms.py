"""Expand the right side of a formula into its terms, with formulaic's parser.

Formulaic gets only the formula's skeleton, such as `v0 * v1 + v2`, and is never asked for a model
matrix, which is the step at which it would evaluate code.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from secure_fed.expressions.nodes import ExpressionError
from secure_fed.expressions.syntax import Token, written

MAX_VARIABLES = 500
MAX_ORDER = 3  # the variables in one interaction
_MOST_PRODUCTS = 20_000  # that expanding a formula may have to try

_OPERATORS = {"+": "+", "-": "-", "*": "*", ":": ":", "/": "/", "^": "**", "**": "**"}
_OPERATORS |= {"%in%": "%in%", "(": "(", ")": ")"}

Piece = Sequence[Token] | str  # a variable's tokens, or a part of the skeleton


def pieces_of(tokens: Sequence[Token]) -> Iterator[Piece]:
    """Split the right side into variables, such as `age` or `log(x)`, and what joins them."""
    place = 0
    while place < len(tokens):
        token, end = tokens[place], place + 1
        is_call = token.kind == "name" and end < len(tokens) and tokens[end].text in "(["
        if is_call or token.text == "{":
            inner = range(end + is_call, len(tokens))
            end = next(n for n in inner if tokens[n].depth == token.depth) + 1
        if token.kind in ("name", "quoted") or token.text == "{":
            yield tokens[place:end]
        elif token.text in (*_OPERATORS, ".", "0", "1", "2", "3"):
            yield _OPERATORS.get(token.text, token.text)
        elif token.text == "|":
            raise ExpressionError(
                "a term has |; for an intercept that varies between sites, remove that term and "
                "set glm.sites, and put a condition inside I(...)"
            )
        else:
            raise ExpressionError(
                f"{token.text!r:.40} cannot stand between terms, in {written(tokens)[:60]!r}; join "
                "terms with +, * or :, and put arithmetic or a condition inside I(...)"
            )
        place = end


def expand(skeleton: str) -> list[tuple[int, ...]]:
    """Return the variables of each term, by their numbers. Main effects come first, as in R."""
    # It loads pandas, which a study without a formula does not need.
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    parser = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.NONE)
    try:
        if _most_products(parser.get_ast(skeleton)) > _MOST_PRODUCTS:
            raise ExpressionError("it expands to too many terms; cross fewer variables")
        parsed: Any = parser.get_terms(skeleton)
        terms = [[factor.expr for factor in term.factors] for term in parsed.root]
    except ExpressionError:
        raise
    # Formulaic raises each of these for some misplaced operator.
    except (FormulaicError, LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise ExpressionError("its terms cannot be read; join each two with +, * or :") from None
    if ["1"] not in terms:
        raise ExpressionError("it removes the intercept, which every model has; remove the 0 or -1")
    terms.remove(["1"])
    if not all(name.startswith("v") for term in terms for name in term):
        raise ExpressionError("it has a number as a term; put arithmetic inside I(...)")
    if max(map(len, terms), default=0) > MAX_ORDER:
        raise ExpressionError(f"it has an interaction of over {MAX_ORDER} variables; cross fewer")
    return sorted((tuple(sorted(int(name[1:]) for name in term)) for term in terms), key=len)


def _most_products(tree: Any) -> int:
    """Return a bound on the work of expanding a part, which grows exponentially with `*`."""
    if not hasattr(tree, "operator"):
        return 1
    sizes, symbol = [], tree.operator.symbol
    for argument in tree.args:
        sizes.append(min(_most_products(argument), _MOST_PRODUCTS + 1))
    if symbol in ("+", "-"):
        return sum(sizes)
    if symbol in ("**", "^"):
        if (power := getattr(tree.args[1], "token", "")) not in ("1", "2", "3"):
            raise ExpressionError("a power of terms must be 2 or 3; put arithmetic inside I(...)")
        if not hasattr(tree.args[0], "operator"):
            raise ExpressionError("x^2 crosses x with itself, which is x; write I(x^2)")
        return int(sizes[0] ** int(power))
    return int(sizes[0] * sizes[-1] + sum(sizes) * (symbol != ":"))
