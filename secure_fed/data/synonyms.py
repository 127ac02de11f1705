"""Recognise two-valued answers that programs spell in several ways: `TRUE`, `yes` and `1`."""

from collections.abc import Collection

from secure_fed.study.keys.spelling import normalise

Pair = tuple[frozenset[str], frozenset[str]]


def _pair(first: str, second: str) -> Pair:
    return frozenset(first.split()), frozenset(second.split())


NO_YES = _pair(
    "0 no n false f unchecked nein falsch non faux falso nee onwaar",
    "1 yes y true t checked ja wahr oui vrai verdadero vero si sí waar",
)
PAIRS = (
    NO_YES,
    _pair("female f woman", "male m man"),
    _pair("negative neg", "positive pos"),
)
# Beside one of these, the spelling belongs to another pair: `1` with `2`, and `F` with `M`.
RIVALS = {"1": "2", "0": "2", "f": "m"}


def is_answer(text: str) -> bool:
    """Return whether the text is a spelling of yes or no, of a sex, or of a test's result."""
    return any(normalise(text) in side for pair in PAIRS for side in pair)


def pair_of(keys: Collection[str]) -> Pair | None:
    """Return the pair that holds all these normalised values, with some on each side, or None."""
    found = set(keys)
    fitting = (p for p in PAIRS if found <= p[0] | p[1] and found & p[0] and found & p[1])
    return next(fitting, None)


def as_flag(text: str) -> float | None:
    """Return 1 for a word that means yes, 0 for one that means no, and otherwise None."""
    return next((float(n) for n, side in enumerate(NO_YES) if normalise(text) in side), None)
