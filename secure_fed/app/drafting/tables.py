"""Survey tables, and guess what each column is."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import numpy as np

from secure_fed.app.drafting.leaks import gives_label_away
from secure_fed.app.drafting.survey import Survey, classes_of, distinct
from secure_fed.data import cells, dates
from secure_fed.data.table_file import TableFile
from secure_fed.data.tables import listing, require_columns
from secure_fed.errors import InputError, Problems
from secure_fed.schema.data_keys import Column
from secure_fed.schema.spelling import normalise

_NAMED_AS_ID = re.compile(r"(^|[ _-])(id|mrn)$", re.IGNORECASE)
_MOST_CODES = 5  # whole numbers with this few values are taken for codes, not amounts
_MOST_CATEGORIES = 100
_SENTENCE_WORDS = 4
_MOST_PAIRS = 100_000  # of a value and a label: enough to judge a column by
_IDENTIFIER_ROWS = 20  # below this, a column of all-different values may be chance


def survey_tables(
    sites: Sequence[Path], target: Path | None, label: str | None, encoding: str
) -> Survey:
    problems, files = Problems(), []
    for path in [*sites, *([target] if target else [])]:
        with problems.gather():
            files.append(TableFile(path, encoding))
    problems.raise_any()
    site_files, target_file = files[: len(sites)], files[-1] if target else None
    label = label or _guess_label(site_files[0], target_file)
    names = {normalise(n): n for file in reversed(site_files) for n in file.header if n}
    if normalise(label) not in names:
        raise InputError(
            f"the sites have no column {label!r}; give --label one of {listing([*names.values()])}"
        )
    features = [name for normalised, name in names.items() if normalised != normalise(label)]
    counts, rows, with_label = {}, [], defaultdict[str, Counter[tuple[str, str]]](Counter)
    for file in files:
        with problems.gather():
            require_columns(file, features if file is target_file else [label, *features])
            counts[file], total = _count(file, None if file is target_file else label, with_label)
            rows.append(total)
    problems.raise_any()

    labels = [text for file in site_files for text in counts[file][normalise(label)]]
    classes = classes_of((t for t in labels if not cells.is_missing(t)), f"the column {label!r}")
    survey = Survey(rows[: len(sites)], classes, label=names[normalise(label)], encoding=encoding)
    for file in site_files:
        if gaps := sum(n for t, n in counts[file][normalise(label)].items() if cells.is_missing(t)):
            survey.remarks.append(
                f"{file.path.name!r} has no label in {gaps} of its rows; fill in or remove them"
            )
    if target_file:
        given = counts[target_file].get(normalise(label), ())
        survey.target_rows = rows[-1]
        survey.target_labelled = any(not cells.is_missing(text) for text in given)
    for name in features:
        _describe(survey, name, [counts[file][normalise(name)] for file in files])
        if name in survey.columns and gives_label_away(with_label[normalise(name)]):
            del survey.columns[name]
            survey.remarks.append(
                f"{name!r} is left out: it gives the label away, as if it were recorded afterwards"
            )
    if not survey.columns:
        raise InputError(
            f"{sites[0]} has no column that a model could use; add numbers or categories"
        )
    return survey


def _guess_label(site: TableFile, target: TableFile | None) -> str:
    absent = [n for n in site.header if target and n and normalise(n) not in target.index]
    if len(absent) == 1:
        return absent[0]
    if "label" in site.index:
        return "label"
    raise InputError(
        f"a table needs a label column; add --label with one of {listing(site.header)}"
    )


def _count(
    file: TableFile, label: str | None, with_label: dict[str, Counter[tuple[str, str]]]
) -> tuple[dict[str, Counter[str]], int]:
    counts: dict[str, Counter[str]] = {name: Counter() for name in file.index}
    rows = 0
    for chunk in file.chunks():
        rows += len(chunk.lines)
        for name, number in file.index.items():
            counts[name].update(chunk.columns[number])
            if label and len(with_label[name]) < _MOST_PAIRS:
                labels = chunk.columns[file.index[normalise(label)]]
                with_label[name].update(zip(chunk.columns[number], labels, strict=True))
    return counts, rows


def _describe(survey: Survey, name: str, by_file: list[Counter[str]]) -> None:
    everywhere: Counter[str] = sum(by_file, Counter())
    present = Counter({t: n for t, n in everywhere.items() if not cells.is_missing(t)})
    numbers: Counter[float] = Counter()
    for text, count in present.items():
        if (value := cells.number(text)) is not None:
            numbers[value] += count
    values = distinct(present)
    # A stray word does not make a column of numbers into categories: reading it is an error.
    numeric = numbers.total() >= 0.9 * present.total() and (
        numbers.total() == present.total() or len(numbers) > _MOST_CODES
    )
    whole = all(value.is_integer() for value in numbers)
    unique = all(max(seen.values()) == 1 and len(seen) >= _IDENTIFIER_ROWS for seen in by_file)
    if len(values) < 2:
        survey.remarks.append(f"{name!r} is left out: it has one value, or none")
    elif not numeric and (days := _days(present)):
        first, last = (date.fromordinal(day).year for day in (min(days), max(days)))
        survey.columns[name] = Column(dates=[date(first, 1, 1), date(last, 12, 31)])
    elif (unique and (not numeric or (whole and _is_dense(by_file)))) or (
        _NAMED_AS_ID.search(name) and len(values) > _MOST_CATEGORIES // 5
    ):
        if survey.id is None and not any(" " in text.strip() for text in present):
            survey.id = name
        survey.remarks.append(f"{name!r} is left out: it looks like an identifier or free text")
    elif numeric and not (whole and 2 < len(numbers) <= _MOST_CODES):
        missing = ["0"] if _zero_is_a_gap(numbers) else []
        if missing:
            del numbers[0]
            survey.remarks.append(f"in {name!r}, 0 is far below all else, so it is read as missing")
        survey.columns[name] = Column(range=_round_range(numbers), missing=missing)
    elif len(values) <= _MOST_CATEGORIES and not _are_comments(present, everywhere.total()):
        survey.columns[name] = Column(categories=values)
    else:
        survey.remarks.append(
            f"{name!r} is left out: {len(values)} different texts, as in free text"
        )


def _are_comments(present: Counter[str], rows: int) -> bool:
    """Mostly empty, with a sentence that only one row has. As a category, it would be published."""
    return present.total() < rows / 2 and any(
        count == 1 and len(text.split()) >= _SENTENCE_WORDS for text, count in present.items()
    )


def _days(present: Counter[str]) -> list[int]:
    """Every reading of the cells, if nearly all of them are dates."""
    days: list[int] = []
    others, most = 0, 0.1 * present.total()
    for text, count in present.items():
        ways = dates.readings(text)
        days += ways.values()
        others += count * (not ways)
        if others > most:
            return []
    return days


def _is_dense(by_file: list[Counter[str]]) -> bool:
    """So close together that chance would have repeated one: a counter, not an amount."""
    numbers = [[cells.number(text) or 0.0 for text in seen] for seen in by_file]
    return any(max(found) - min(found) < len(found) ** 2 / 10 for found in numbers)


def _zero_is_a_gap(numbers: Counter[float]) -> bool:
    others = np.array([value for value in numbers if value != 0])
    if 0 not in numbers or len(others) < 10 or others.min() < 0:
        return False
    low, high = np.quantile(
        others, [0.25, 0.75], weights=[numbers[value] for value in others], method="inverted_cdf"
    )
    return bool(low > 2.5 * (high - low) and others.min() > high - low)


def _round_range(numbers: Counter[float]) -> list[float]:
    """Rounded outward, so that the study does not quote the most extreme row."""
    low, high = min(numbers), max(numbers)
    if not 1e-300 < high - low < 1e300:
        return [low, high] if low < high else [low - 1, low + 1]
    digits = -math.floor(math.log10((high - low) / 2.5))
    unit = 10.0**-digits
    return [
        round(math.floor(low / unit) * unit, digits),
        round(math.ceil(high / unit) * unit, digits),
    ]
