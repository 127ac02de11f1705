"""Decide when two spellings of a header, label or category mean the same thing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})", re.ASCII)
_PADDING = re.compile(r"0+(?=\d)", re.ASCII)
_ANY_OTHER, _OR_ANY_OTHER = "(any other)", " (or any other)"


def normalise(text: str) -> str:
    """Return a form that ignores case, spacing and number format: `1`, `1.0` and `1,0` match."""
    normalised = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if _NUMBER.fullmatch(normalised):
        return format(Decimal(normalised.replace(",", ".")).normalize() + 0, "f")
    return normalised


def category_key(text: str) -> str:
    """Normalise a category but keep leading zeros, since `0389` and `389` are two codes."""
    normalised, zeros = normalise(text), _PADDING.match(text.strip())
    return zeros[0] + normalised if zeros and _NUMBER.fullmatch(normalised) else normalised


def catch_all(host: str | None = None) -> str:
    """Name the category that takes every value that is not listed, and `host` if one is given."""
    return _ANY_OTHER if host is None else host + _OR_ANY_OTHER


def is_catch_all(category: str) -> bool:
    """Return whether this category takes every value that its column does not list."""
    return category == _ANY_OTHER or category.endswith(_OR_ANY_OTHER)


def host_of(category: str) -> str:
    """Return the value that a category names: `3` for both `3` and `3 (or any other)`."""
    return category.removesuffix(_OR_ANY_OTHER)


def doubles(key: str, normalised: Iterable[str]) -> Iterator[str]:
    """Yield a problem for each name that occurs more than once."""
    for name, count in Counter(normalised).items():
        if count > 1:
            yield f"{key} has {name!r} {count} times, ignoring case and spacing; keep one"


def listing(names: Sequence[str], limit: int = 12) -> str:
    """Return the first few names, quoted, for a message."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(f"{name!r:.60}" for name in names[:limit]) + more
