"""Expand the right side of a formula into its terms, by the rules of R.

The expansion sees only the formula's skeleton, such as `v0 * v1 + v2`, and evaluates nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import groupby

from secure_fed.expressions.nodes import ExpressionError
from secure_fed.expressions.syntax import Token, written

MAX_VARIABLES = 500
MAX_ORDER = 3  # the variables in one interaction
_MOST_PRODUCTS = 40_000  # that expanding a formula may have to try

_OPERATORS = {"+": "+", "-": "-", "*": "*", ":": ":", "/": "/", "^": "**", "**": "**"}
_OPERATORS |= {"%in%": "%in%", "(": "(", ")": ")"}
# How tightly each operator binds. All of them group from the left.
_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "%in%": 3, ":": 4, "**": 5}
_INTERCEPT = frozenset({"1"})
_UNREADABLE = "its terms cannot be read; join each two with +, * or :"

_Term = frozenset[str]  # the variables that it multiplies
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
    try:
        terms = _Expansion(_words(skeleton)).whole()
    except RecursionError:
        raise ExpressionError(_UNREADABLE) from None
    if _INTERCEPT not in terms:
        raise ExpressionError("it removes the intercept, which every model has; remove the 0 or -1")
    terms.remove(_INTERCEPT)
    if not all(name.startswith("v") for term in terms for name in term):
        raise ExpressionError("it has a number as a term; put arithmetic inside I(...)")
    if max(map(len, terms), default=0) > MAX_ORDER:
        raise ExpressionError(f"it has an interaction of over {MAX_ORDER} variables; cross fewer")
    return sorted((tuple(sorted(int(name[1:]) for name in term)) for term in terms), key=len)


def _words(skeleton: str) -> Iterator[str]:
    """Yield the skeleton's words after an intercept, with 0 as -1, and each run of signs as one."""
    spaced = f"1 + {skeleton}".replace("(", " ( ").replace(")", " ) ")
    words = (each for word in spaced.split() for each in (("-", "1") if word == "0" else (word,)))
    for is_sign, run in groupby(words, ("+", "-").__contains__):
        own = list(run)
        yield from ["+-"[own.count("-") % 2]] if is_sign else own


class _Expansion:
    """Reads the words once, from left to right. Each part's value is its terms, in order."""

    def __init__(self, words: Iterable[str]) -> None:
        self._words, self._products = list(words)[::-1], 0

    def whole(self) -> list[_Term]:
        terms = self._bound_by(1)
        if self._words:
            raise ExpressionError(_UNREADABLE)
        return terms

    def _next(self) -> str:
        return self._words.pop() if self._words else ""

    def _bound_by(self, least: int) -> list[_Term]:
        """Read a part whose operators all bind at least so tightly."""
        terms = self._operand()
        while self._words and (binding := _BINDING.get(self._words[-1], 0)) >= least:
            if (operator := self._next()) == "**":
                terms = self._power(terms)
            else:
                terms = self._joined(operator, terms, self._bound_by(binding + 1))
        return terms

    def _operand(self) -> list[_Term]:
        if (word := self._next()).isalnum():
            return [frozenset({word})]
        if word == "(":
            if self._words[-1:] == ["+"]:
                self._next()
            terms = self._bound_by(1) if self._words[-1:] != ["-"] else self._after_a_minus()
            if self._next() == ")":
                return terms
        raise ExpressionError(_UNREADABLE)

    def _after_a_minus(self) -> list[_Term]:
        """Read a part that begins with a minus, which has nothing to remove from."""
        self._next()
        self._bound_by(2)
        terms: list[_Term] = []
        while self._words[-1:] in (["+"], ["-"]):
            terms = self._joined(self._next(), terms, self._bound_by(2))
        return terms

    def _power(self, terms: list[_Term]) -> list[_Term]:
        if (power := self._next()) not in ("1", "2", "3") or self._words[-1:] == ["**"]:
            raise ExpressionError("a power of terms must be 2 or 3; put arithmetic inside I(...)")
        if len(terms) == 1 and len(terms[0]) == 1:
            raise ExpressionError("x^2 crosses x with itself, which is x; write I(x^2)")
        return reduce(self._crossed, [terms] * int(power))

    def _joined(self, operator: str, left: list[_Term], right: list[_Term]) -> list[_Term]:
        if operator == "-":
            removed = set(right)
            return [term for term in left if term not in removed]
        if operator == ":":
            return self._crossed(left, right)
        if operator in ("/", "%in%"):
            outer, inner = (left, right) if operator == "/" else (right, left)
            if not outer:
                raise ExpressionError(_UNREADABLE)
            nested = self._crossed([frozenset[str]().union(*outer)], inner)
            left, right = outer if operator == "/" else [], nested
        products = self._crossed(left, right) if operator == "*" else []
        return list(dict.fromkeys([*left, *right, *products]))

    def _crossed(self, left: list[_Term], right: list[_Term]) -> list[_Term]:
        self._products += len(left) * len(right)
        if self._products > _MOST_PRODUCTS:
            raise ExpressionError("it expands to too many terms; cross fewer variables")
        return list(dict.fromkeys(one | other for one in left for other in right))
