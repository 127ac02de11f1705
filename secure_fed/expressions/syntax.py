"""Split a study's text into tokens, and parse an expression in R's or Python's notation.

Python's parser sees only placeholders and operators, never a name or a string of the user's. Its
tree is then read by `compiler.py`, and is never compiled to code.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from secure_fed.expressions.nodes import ExpressionError

MAX_LENGTH = 10_000  # characters of a formula or a condition
MAX_TOKENS = 1000  # of one term or one condition
MAX_DEPTH = 20  # brackets inside one another

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?)(?![\w.])
      | (?P<name>[^\W\d][\w.]*)
      | (?P<quoted>`[^`]+`)
      | (?P<text>"[^"]*"|'[^']*')
      | (?P<symbol>%in%|%/%|%%|\*\*|//|&&|\|\||[<>=!]=|[-+*/^%<>=!&|~:,.()\[\]{}])
    )""",
    re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_KEYWORDS = ("and", "or", "not", "in", "if", "else")
# `&` and `|` bind as loosely as in R and in pandas' `query`, so `a > 1 & b > 2` needs no brackets.
_IN_PYTHON = {"&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "~": "not", "^": "**"}
_IN_PYTHON |= {"%in%": "in", "%%": "%", "%/%": "//", ":": "@", "{": "(", "}": ")"}


class Token(NamedTuple):
    """A `number`, `name`, `quoted` name, `text` or `symbol`, and how many brackets enclose it."""

    kind: str
    text: str
    depth: int
    is_spaced: bool  # whether white space comes before it


def tokens_of(text: str) -> list[Token]:
    """Split a text into tokens. Raise `ExpressionError` unless its brackets match."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"it has {len(text):,} characters; give at most {MAX_LENGTH:,}")
    tokens, waiting, place, text = list[Token](), list[str](), 0, text.strip()
    while place < len(text):
        if (match := _TOKEN.match(text, place)) is None:
            raise ExpressionError(
                f"it cannot be read from {text[place:].strip()[:20]!r} on; close any quotation, "
                "and put a column's name in `back quotes` if it has such characters"
            )
        kind = match.lastgroup or ""
        own = match[kind]
        if own in _CLOSERS.values() and (not waiting or waiting.pop() != own):
            raise ExpressionError(f"its {own!r} closes no bracket; correct the brackets")
        tokens.append(Token(kind, own, len(waiting), match.start(kind) > place))
        waiting += _CLOSERS.get(own, "")
        if len(waiting) > MAX_DEPTH:
            raise ExpressionError(f"it is nested too deep; use at most {MAX_DEPTH} levels")
        place = match.end()
    if waiting:
        raise ExpressionError(f"it lacks a closing {waiting[-1]!r}; add it")
    return tokens


def written(tokens: Sequence[Token]) -> str:
    """Return the tokens as the user wrote them, on one line."""
    return " ".join("".join(" " * each.is_spaced + each.text for each in tokens).split())


def split(tokens: Sequence[Token], symbol: str) -> list[Sequence[Token]]:
    """Split tokens at a symbol, wherever no bracket encloses it."""
    cuts = [n for n, each in enumerate(tokens) if each.text == symbol and each.depth == 0]
    return [tokens[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, len(tokens)], strict=True)]


class Parsed:
    """One expression's tree, whose names are placeholders for its tokens."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.tokens, self.text = tokens, written(tokens)
        if len(tokens) > MAX_TOKENS:
            raise ExpressionError(
                f"{self.text[:40]!r} has {len(tokens):,} names, values and operators; "
                f"give at most {MAX_TOKENS:,}"
            )
        try:
            self.tree = ast.parse(" ".join(self._in_python()), mode="eval").body
        except (SyntaxError, RecursionError, MemoryError):
            is_assigned = any(t.text == "=" and t.depth == tokens[0].depth for t in tokens)
            fix = "compare with ==" if is_assigned else "check its operators and commas"
            raise ExpressionError(
                f"{self.text[:60]!r} is not an expression; {fix}, and put a name that has spaces "
                "in `back quotes`"
            ) from None

    def _in_python(self) -> Iterator[str]:
        for place, token in enumerate(self.tokens):
            is_operator = token.kind == "symbol" or token.text in _KEYWORDS
            yield _IN_PYTHON.get(token.text, token.text) if is_operator else f"t{place}"

    def token(self, placeholder: str) -> Token:
        """Return the token for which a name in the tree stands."""
        return self.tokens[int(placeholder[1:])]
