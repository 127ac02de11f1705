"""When two spellings of a header, label or category are the same thing."""

import re
import unicodedata
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})", re.ASCII)


def fold(text: str) -> str:
    """Ignore letter case, spacing and how a number is written: `1`, `1.0` and `1,0` are one."""
    folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if _NUMBER.fullmatch(folded):
        return format(Decimal(folded.replace(",", ".")).normalize() + 0, "f")
    return folded
