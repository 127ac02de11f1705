"""Detect columns that identify a person. A study goes to every party, so it must list none."""

import re
from collections import Counter
from enum import Enum, auto
from itertools import compress
from statistics import median

import numpy as np

from secure_fed.app.drafting.cell_counts import CellCounts
from secure_fed.app.drafting.profile import Profile
from secure_fed.data import cells, headings
from secure_fed.study.keys.spelling import normalise

_FEW_VALUES = 5  # up to this many values are answers or codes, whatever the column is called
_MANY_VALUES = 20  # below this, values that all differ may be chance
_OWN_VALUES = 10  # this many values, hardly any shared between sites, are not categories
_MOST_VISITS = 100  # on average, of one patient
_ANSWER = re.compile(
    "yes|no|y|n|true|false|none|other|unknown|(fe)?male|m|f|(un)?checked|case|control|ja|nein|oui"
)
_CONTACT = re.compile(
    r"\S+@\S+\.\S+|(?=(\D*\d){7})\+?[\d(][\d ()./-]{7,18}\d|(mrs?|ms|miss|dr|prof|herr|frau)\b.+"
    r"|[^\W\d]\. ?[^\W\d]{3,} ?, .+|[^\W\d]{2,},? [^\W\d]\."
)
# Enough of the commonest names to know a column of them. None is also an everyday word.
_NAME = re.compile(
    r"\b(smith|johnson|williams|jones|garcia|miller|davis|rodriguez|martinez|hernandez|lopez|wilson"
    "|gonzalez|anderson|thomas|taylor|moore|jackson|martin|lee|perez|thompson|harris|clark|lewis"
    "|evans|robinson|davies|wright|patel|singh|kumar|khan|nguyen|kim|chen|wang|li|zhang|liu|müller"
    "|mueller|schmidt|schneider|fischer|weber|meyer|bernard|dubois|rossi|silva|santos|ivanov|sato"
    "|suzuki|cohen|james|john|robert|michael|david|william|richard|joseph|peter|paul|mary|patricia"
    r"|jennifer|linda|elizabeth|susan|sarah|maria|anna|emma|olivia|alice|bob|jane|ahmed|ali|jose)\b"
)


class Who(Enum):
    """The kind of identifying data that a column holds."""

    PATIENT = auto()  # an identifier that repeats, and that is likely a patient's
    RECORD = auto()  # any other identifier
    PERSONAL = auto()  # a name, a telephone number or an address


def who_is_in(column: Profile) -> Who | None:
    """Return what a column identifies, judged by its name and its cells, or None if nobody."""
    if len(column.present) < 2 or (column.numbers and not column.is_whole and not column.words):
        return None
    values = column.files_with
    if all(map(_ANSWER.fullmatch, values)) or (column.is_coded and len(values) <= _FEW_VALUES):
        return None
    if not column.words and len(values) <= _FEW_VALUES and column.numbers.high < 1000:
        return None
    if headings.names_personal_detail(column.name):
        return Who.PERSONAL
    is_patient = headings.names_patient(column.name)
    many = _FEW_VALUES if headings.names_record(column.name) else _MANY_VALUES
    is_named = headings.names_identifier(column.name) and (
        len(values) > many or not _repeats(column) or _are_own(column)
    )
    if not (is_patient or is_named) and _mostly(column.words, column.present.total()):
        return Who.PERSONAL
    looks_so = is_patient or _looks_like_identifier(column)
    if not (is_patient or is_named or looks_so):
        return None
    # A `drug_id` repeats too, and so does the name of a ward.
    visits = column.present.total() / sum(map(len, column.values_by_file))
    has_digits = not column.words or any(re.search(r"\d", text) for text in column.words)
    is_likely = headings.names_record(column.name) or (looks_so and has_digits and visits > 1.05)
    if _repeats(column) and (is_patient or (is_likely and visits <= _MOST_VISITS)):
        return Who.PATIENT
    return Who.RECORD


def is_personal(text: str) -> bool:
    """Return whether the text looks like an e-mail address, a telephone number or a name."""
    plain = normalise(text[:100])
    return bool(_CONTACT.fullmatch(plain) or _NAME.search(plain))


def is_harmless(text: str) -> bool:
    """Return whether the text is safe to list as a category, however few rows have it."""
    plain = normalise(text)
    is_short = len(plain) <= 3 and not _NAME.search(plain)
    is_number = len(plain) <= 6 and cells.amount(plain) is not None
    return is_short or is_number or bool(_ANSWER.fullmatch(plain))


def _mostly(words: CellCounts, rows: int) -> bool:
    """Return whether most cells are words, and a good part of the different words are personal."""
    sample = words.texts[:1000]
    return words.total() > rows / 2 and sum(map(is_personal, sample)) >= max(2, len(sample) / 4)


def _repeats(column: Profile) -> bool:
    return any(values.total() > len(values) for values in column.values_by_file)


def _are_own(column: Profile) -> bool:
    """Return whether each file has several values, and shares hardly any with another file."""
    shared = int((column.files_with.counts > 1).sum())
    several = median(map(len, column.values_by_file)) >= 3
    return several and len(column.files_with) >= _OWN_VALUES + 10 * shared


def _looks_like_identifier(column: Profile) -> bool:
    is_unique = not _repeats(column) and max(map(len, column.values_by_file)) >= _MANY_VALUES
    if column.words.total() > column.present.total() / 2:
        return is_unique or _are_own(column) or _are_serial(column)
    if column.censored or not column.is_whole or headings.names_amount(column.name):
        return False
    return _are_long(column) or (_counts_up(column) and (is_unique or _are_own(column)))


def _are_serial(column: Profile) -> bool:
    """Return whether the values are many codes that differ only in a number, such as `P001`."""
    shapes = {re.sub(r"\d{3,}", "0", value) for value in column.files_with}
    return len(shapes) == 1 and len(column.files_with) >= _OWN_VALUES


def _counts_up(column: Profile) -> bool:
    """Return whether the numbers are packed more densely than chance allows, as a counter's are."""
    files = [np.nan_to_num(cells.numbers(values.texts)) for values in column.values_by_file]
    spans = [(float(found.max()) - float(found.min()), len(found)) for found in files if len(found)]
    if _repeats(column):
        return all(span < 1.25 * count for span, count in spans)
    return any(span < count**2 / 10 for span, count in spans)


def _are_long(column: Profile) -> bool:
    """Return whether the numbers are long, unrounded and of one width, as record numbers are."""
    if len(column.numbers) <= _FEW_VALUES:
        return False
    if (column.numbers.values % 100 == 0).sum() > len(column.numbers) / 2:
        return False
    texts = [
        text.strip().removesuffix(".0")
        for text in compress(column.texts, ~np.isnan(column.amounts))
    ]
    is_shared = (column.files_with.counts > 1).sum() > len(column.files_with) / 2
    if is_shared and (len(column.numbers) <= _MANY_VALUES or headings.names_code(column.name)):
        return False  # such as the diagnosis 03811
    if any(re.fullmatch(r"0\d{4,}|\+\d{7,}", text) for text in texts):
        return True
    widths = Counter(map(len, texts))
    width, count = widths.most_common(1)[0]
    if width >= 9:  # a spreadsheet may have taken a leading zero from some
        return count > len(texts) / 2
    is_spread = column.numbers.low < 200_000 and column.numbers.high > 800_000
    return count >= 0.98 * len(texts) and (width >= 7 or (width == 6 and is_spread))
