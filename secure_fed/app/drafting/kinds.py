"""Guess whether a column holds numbers, dates or categories."""

import re
from collections import Counter
from dataclasses import dataclass
from datetime import date

import numpy as np

from secure_fed.app.drafting import people
from secure_fed.app.drafting.cell_counts import CellCounts
from secure_fed.app.drafting.disclosure import round_range
from secure_fed.app.drafting.holders import Holders
from secure_fed.app.drafting.missing import (
    is_code_among_words,
    is_no_date,
    missing_codes,
    missing_days,
    zero_is_detached,
    zero_stands_apart,
)
from secure_fed.app.drafting.number_counts import NumberCounts
from secure_fed.app.drafting.profile import Profile
from secure_fed.app.drafting.spellings import is_padded, padded_among
from secure_fed.app.drafting.survey import distinct
from secure_fed.data import cells, dates, headings
from secure_fed.data.categories import SHORT_CODE
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Column
from secure_fed.study.keys.spelling import category_key, listing, normalise

_MOST_CODES = 5  # whole numbers with this few values are taken for codes, not amounts
_MOST_CATEGORIES = 100
_LONGEST_CATEGORY = 200  # characters
_LEAST_HOLDERS = 3  # a text that fewer people have may identify one of them
_MANY_CATEGORIES, _USUAL_HOLDERS = 15, 8  # this many texts, with fewer people each, may be names
_SENTENCE_WORDS = 4
_NO_DATES = 0.1  # a column of dates may have this share of other cells
_FEW_PADDED = 20  # up to this many zero-padded numbers are codes, not fixed-width amounts
_SERIAL = re.compile(r"[A-Za-z]+[_-]?[0-9]+")  # such as P-0042, which is plainly no date or gap
_DRESSED_NUMBER = re.compile(r"[$€£]? ?[+-]?\d[\d.,' ]*(%|[^\W\d][^\s\d]{0,7}|[$€£])?")


@dataclass(frozen=True)
class Guess:
    """A column for the study, or None to leave it out, and what the user should know of it."""

    column: Column | None
    remarks: tuple[str, ...] = ()
    fault: str = ""  # why a likely predictor cannot be read; an analysis refuses such a column

    @classmethod
    def left_out(cls, name: str, why: str, *, is_fault: bool = False) -> "Guess":
        """Return the decision to leave a column out, with a remark that says why."""
        return cls(None, (f"{name!r} is left out: {why}",), why if is_fault else "")


def guess_dates(column: Profile) -> Guess | None:
    """Return a column of dates if nearly all of the cells are dates, and otherwise None."""
    small = (column.numbers.values < 19_000_000).sum()
    if small > _MOST_CODES and column.numbers.total() > column.words.total():
        return None
    if _has_many_others(column):
        return None
    gaps = [*_gap_words(column), *filter(is_no_date, column.present)]
    texts = Counter({t: n for t, n in column.present.pairs() if t not in gaps})
    days, short, others, most = dict[int, list[str]](), 0, 0, _NO_DATES * texts.total()
    for text, count in texts.items():
        ways = dates.readings(text)
        for day in ways.values():
            days.setdefault(day, []).append(text)
        short += count * (not ways and dates.has_short_year(text))
        others += count * (not ways and not dates.has_short_year(text))
        if others > most:
            return None
    if short > most:
        why = "its dates are ambiguous, with two digits for the year; write them like 2020-12-25"
        return Guess.left_out(column.name, why)
    if not days:
        return None
    gaps += [text for day in missing_days(days) for text in days.pop(day)]
    first, last = (date.fromordinal(day).year for day in (min(days), max(days)))
    found = Column(
        dates=[date(first, 1, 1), date(last, 12, 31)], missing=distinct([*gaps, *column.markers])
    )
    remarks = [f"{column.name!r} is read as dates", *_of_missing(column.name, found.missing)]
    if any(_order_is_open(seen) for seen in column.by_file):
        remarks.append(
            f"in {column.name!r}, a file's dates are ambiguous, with the day or the month first, "
            "and will be refused; write them like 2020-12-25"
        )
    return Guess(found, tuple(remarks))


def _has_many_others(column: Profile) -> bool:
    """Return whether too many cells have no year for dates. It soon stops at identifiers."""
    others, most = 0, _NO_DATES * column.present.total()
    for text, count in column.words.pairs():
        if _SERIAL.fullmatch(text):
            others += count
        elif not (dates.readings(text) or dates.has_short_year(text)):
            others += count * (not (cells.is_gap_word(text) or is_no_date(text)))
        if others > most:
            return True
    return False


def _order_is_open(texts: CellCounts) -> bool:
    is_doubtful = any(len(set(dates.readings(text).values())) > 1 for text in texts if "/" in text)
    return is_doubtful and len(dates.orders_shown(texts)) != 1


def guess_kind(column: Profile, holders: Holders) -> Guess:
    """Return a column of numbers or categories. Rare categories are screened out later."""
    if _has_padded_codes(column):
        _require_zeros(column, holders)
        return _categories(column, holders)
    strays = column.words.where([not cells.is_gap_word(text) for text in column.words])
    count, share = len(column.numbers), strays.total() / column.present.total()
    # A stray word does not make a column of numbers into categories: reading it is an error.
    is_numeric = count and (
        not strays
        or (share <= 0.1 and count > _MOST_CODES)
        or (len(distinct(strays)) <= 2 and count > 2 * _MOST_CODES)
    )
    if is_numeric and not column.is_coded and not column.real_markers:
        return _numbers(column, strays)
    dressed = sum(n for text, n in strays.pairs() if _DRESSED_NUMBER.fullmatch(text.strip()[:40]))
    if dressed > 0.9 * strays.total() and len(column.present) > 4 * _MOST_CODES:
        why = "its numbers have units or grouped digits; save them as plain numbers"
        return Guess.left_out(column.name, why, is_fault=True)
    return _categories(column, holders)


def _has_padded_codes(column: Profile) -> bool:
    """Return whether leading zeros are part of the values, as in the diagnoses `0389` and `389`."""
    padded = [text.strip() for text in padded_among(column.present.texts)]
    if not padded or headings.names_amount(column.name) or not column.is_whole:
        return bool(padded) and headings.names_code(column.name)
    longest = max(map(len, padded))
    has_twins = any(
        len({*map(category_key, own)}) > len({*map(normalise, own)}) for own in column.by_file
    )
    is_few = len(column.numbers) <= _FEW_PADDED
    if headings.names_code(column.name) or (is_few and (has_twins or longest > SHORT_CODE)):
        return True
    return longest > 3 and not headings.names_vital_measure(column.name) and _are_far_apart(column)


def _are_far_apart(column: Profile) -> bool:
    """Return whether the numbers are sparse in their range and yet recur, as codes do."""
    values = column.numbers
    return values.high - values.low > 10 * len(values) and values.total() > 3 * len(values)


def _require_zeros(column: Profile, holders: Holders) -> None:
    """Refuse a file that has no leading zero, and has codes that other files write with one."""
    padded = {normalise(text): text.strip() for text in column.present if is_padded(text)}
    for name, own in zip(holders.names, column.by_file, strict=False):
        bare = [key for key in map(normalise, own) if key in padded and len(key) > SHORT_CODE]
        if bare and not any(map(is_padded, own)):
            raise InputError(
                f"{name}, column {column.name!r} has {bare[0]!r} where other files have "
                f"{padded[bare[0]]!r}, as if a spreadsheet had dropped the leading zeros; save "
                "the codes as text, or give --leave-out with the column's name"
            )


def _gap_words(column: Profile) -> list[str]:
    return list(filter(cells.is_gap_word, column.words))


def _of_missing(name: str, markers: list[str]) -> list[str]:
    """Return a remark on a column's unusual missing markers. The usual ones share one remark."""
    markers = [marker for marker in markers if not cells.is_missing(marker)]
    return [f"in {name!r}, {listing(markers)} is read as missing"] if markers else []


def _numbers(column: Profile, strays: CellCounts) -> Guess:
    name, numbers = column.name, column.numbers
    if fraction := column.has_fractions:
        divisors = np.where(list(map(cells.is_percentage, column.texts)), 100, 1)
        numbers = NumberCounts.of(column.amounts / divisors, column.counts)
    limits = {found[0] for text in column.censored if (found := cells.amount(text))}
    codes = [code for code in missing_codes(numbers) if code not in limits]
    numbers = numbers.without(codes)
    missing = [f"{code:.12g}" for code in codes] + distinct([*_gap_words(column), *column.markers])
    remarks = _of_missing(name, missing)
    if not fraction and _are_codes(numbers, column):
        texts = [
            t for t in column.present if t not in column.words and cells.number(t) not in codes
        ]
        return Guess(Column(categories=distinct(texts), missing=missing), tuple(remarks))
    if len(numbers) < 2:
        return Guess.left_out(name, "it has one value, or none")
    if zero_is_detached(numbers) and headings.names_vital_measure(name):
        numbers = numbers.without([0])
        missing.insert(0, "0")
        remarks.append(f"in {name!r}, 0 cannot be a living person's, so it is read as missing")
    elif zero_stands_apart(numbers):
        remarks.append(
            f"in {name!r}, 0 is far below all else, and is read as a value; if it means not "
            "measured, list it in the column's missing"
        )
    if column.percentages:
        remarks.append(f"in {name!r}, a cell that shows 45% is read as {0.45 if fraction else 45}")
    if column.has_durations:
        remarks.append(f"in {name!r}, a time such as 36:30:00 is read as hours, here 36.5")
    if column.censored:
        remarks.append(
            f"{name!r} has censored cells, as '<5' would be, and each is read as its limit"
        )
    if strays:
        remarks.append(
            f"{name!r} is numbers, but some cells are words, and will be refused; "
            "correct them, or list them as missing"
        )
    span = round_range(numbers.low, numbers.high)
    return Guess(Column(range=span, missing=missing, fraction=fraction), (*remarks,))


def _are_codes(numbers: NumberCounts, column: Profile) -> bool:
    """Return whether the numbers are categories: stages 1 to 4, `1+` to `3+`, or `<65`, `>=65`."""
    if column.percentages:  # another site may write 45 for 45%
        return False
    if column.censored.total() == numbers.total():
        return len(distinct(column.censored)) > 1
    if len(numbers) > _MOST_CODES or not numbers.is_whole:
        return False
    if column.censored:
        return len(numbers) > 1 and numbers.high <= _MOST_CODES
    return len(numbers) > 2


def _categories(column: Profile, holders: Holders) -> Guess:
    name, values = column.name, distinct(column.present, category_key)
    is_free = len(values) > _MOST_CATEGORIES or max(map(len, values)) > _LONGEST_CATEGORY
    if is_free or _are_comments(column):
        return Guess.left_out(name, f"{len(values)} different texts, as in free text")
    if column.is_coded:  # value labels come from the file's codebook, not from a patient
        how = "value labels" if column.by_labels else "codes, since not every file has its labels"
        found = Column(categories=values, missing=distinct(column.markers))
        return Guess(found, (f"{name!r} is read by its {how}",))
    counts = holders.by_category(values).sum(0).tolist()
    held = +Counter(dict(zip(map(category_key, values), counts, strict=True)))
    codes = [value for value in values if is_code_among_words(value)]
    codes = codes if len(codes) == len(column.numbers) else []  # else it has numbers of its own
    rare = {v for v in held if held[v] < _LEAST_HOLDERS and not people.is_harmless(v)}
    is_thin = len(held) >= _MANY_CATEGORIES and held.total() < _USUAL_HOLDERS * len(held)
    is_thin &= not all(map(people.is_harmless, held))
    kept = [value for value in values if value not in codes]
    if is_thin or not kept or sum(held[value] for value in rare) > held.total() / 5:
        return Guess.left_out(name, "few people have each of its texts, so they may be names")
    codes += distinct(column.markers)
    remarks = _of_missing(name, codes)
    if real := distinct(column.real_markers):
        remarks.append(
            f"in {name!r}, {listing(real)} is read as a value; if it means missing, move it from "
            "the column's categories to its missing"
        )
    if len(kept) > _MOST_CODES and all(text.istitle() and len(text) > 3 for text in kept):
        remarks.append(f"{name!r} lists proper names; remove it if they are people's")
    return Guess(Column(categories=kept, missing=codes), tuple(remarks))


def _are_comments(column: Profile) -> bool:
    """Return whether the column is mostly empty, and has a sentence that only one row has."""
    return column.present.total() < column.rows / 2 and any(
        count == 1 and len(text.split()) >= _SENTENCE_WORDS for text, count in column.words.pairs()
    )
