"""Tell a marker for "missing" from a real value that is spelt the same, such as the grade `-`."""

import re
from collections.abc import Collection

from secure_fed.data import headings, synonyms
from secure_fed.study.keys.spelling import normalise

_SIGN = re.compile(r"\(?([+±]+|\+ ?/? ?[-–−]|[-–−] ?/ ?\+|\d ?\+|\+{1,4} ?\w+)\)?|trace|spur")
_REGION = re.compile(
    r"eu|eur|apac|emea|latam|mena|anz|row|europe|asia|africa|oceania|asia.pacific"
    r"|(south|latin) america"
)
_ION = re.compile(r"k|cl|ca|mg|hco3")
_CODE = re.compile(r"[A-Z]{2,5}")
_NOT_A_CODE = re.compile(r"[IVX]+[ABC]?|[ACGT]{2}|AB")  # stages, genotypes and a blood group


def is_surely_a_value(marker: str, others: Collection[str], column: str) -> bool:
    """Return whether the column's name or other values show that this marker is a real value."""
    key, keys = normalise(marker), set(map(normalise, others))
    if key == "-" and any(map(_SIGN.fullmatch, keys)):
        return True
    if key == "na":
        is_place = headings.names_place(column) and any(map(_CODE.fullmatch, others))
        is_ion = sum(bool(_ION.fullmatch(each)) for each in keys) > len(keys) / 2
        return is_place or is_ion or any(map(_REGION.fullmatch, keys))
    # Beside one other value, as in `x` and `-` or `present` and `null`, it is the other answer.
    return key in ("-", "null", "missing") and len(keys) == 1


def may_be_a_value(marker: str, others: Collection[str], column: str) -> bool:
    """Return whether the marker is a real value or might be one, as `NA` might among codes."""
    short = filter(_CODE.fullmatch, others)
    codes = [
        text for text in short if not (_NOT_A_CODE.fullmatch(text) or synonyms.is_answer(text))
    ]
    is_among_codes = normalise(marker) == "na" and len(codes) > len(others) / 2
    return is_among_codes or is_surely_a_value(marker, others, column)
