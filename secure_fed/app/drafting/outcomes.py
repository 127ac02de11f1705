"""Draft what a study predicts: its task's keys, from the user's choice and the sites' labels."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.app.drafting.choice import Choice
from secure_fed.app.drafting.disclosure import MIN_CELL, CellRule, round_range
from secure_fed.app.drafting.events import events_of, means_event, yes_of
from secure_fed.app.drafting.holders import Holders
from secure_fed.app.drafting.leaks import LabelledCells
from secure_fed.app.drafting.missing import is_code_among_words, missing_codes
from secure_fed.app.drafting.number_counts import Floats, NumberCounts
from secure_fed.app.drafting.profile import Profile
from secure_fed.app.drafting.survey import Survey, distinct
from secure_fed.data import cells
from secure_fed.data.labels import LabelReader
from secure_fed.data.rows import is_labelled
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.spelling import catch_all, category_key, listing
from secure_fed.tasks import task_of

_MOST_STATES = 10  # of an event's column
_EVENTS_IN_A_BIN, _FEWEST_BINS, _MOST_BINS = 15, 3, 10
_TIME_MARGIN = 3  # wide, since an event after the last bin counts as censored
_SAMPLED_ROWS = 5000
_SMALL_CODES = (9, -9)  # beside two other numbers, these mean that there is no outcome


def outcome_values(column: Profile, sites: int, *, is_amount: bool) -> tuple[list[str], list[str]]:
    """Return the outcomes in a label's column at the sites, and its markers for "no outcome"."""
    for text, complaint in cells.UNREADABLE.items():
        if text in column.words.texts:
            raise InputError(f"the label {column.name!r} has a cell that {complaint}")
    codes = missing_codes(column.numbers)
    if not is_amount:  # a lone digit, such as the -1 of -1, 0 and 1, is as likely a class
        is_pair = len(column.numbers) - len(codes) == 2
        codes = [code for code in codes if abs(code) > 10 or (is_pair and code in _SMALL_CODES)]
    gaps = [
        t
        for t in column.present
        if cells.number(t) in codes
        or (is_code_among_words(t) and column.words.total() > column.numbers.total())
    ]
    words = list(filter(cells.is_gap_word, column.words))
    others = len(distinct(text for text in column.present if text not in (*gaps, *words)))
    if is_amount or 2 <= others <= _MOST_STATES:  # among many classes, `unknown` may be one
        gaps += words
    texts = (text for own in column.by_file[:sites] for text in own)
    values = [text for text in dict.fromkeys(texts) if text in column.present and text not in gaps]
    return values, distinct([*gaps, *column.markers])


def label_keys(columns: Sequence[Profile], sites: int, choice: Choice) -> dict[str, Any]:
    """Return the `[data]` keys that say how to read the outcome, for all but classification."""
    has_states, has_time = choice.takes("classes"), choice.takes("time")
    amounts = columns[1:] if has_time else () if has_states else columns
    names = [column.name for column in columns]
    found = [outcome_values(column, sites, is_amount=column in amounts) for column in columns]
    for column in (column for column in amounts if column.has_fractions):
        raise InputError(
            f"the label {column.name!r} is written as 45% in some files and as 0.45 in others; "
            "write it the same way in all"
        )
    missing = {name: markers for name, (_, markers) in zip(names, found, strict=True) if markers}
    more = {"label_missing": missing} if missing else {}
    if not has_states:
        return {"label": names[0]} | more
    if has_time:
        label, time = names
        classes = _states(columns[0], found[0][0], sites)
        events = events_of(classes, label, choice)
        keys = {"time": time, "label": label, "classes": classes, "positive": events.positive}
        return keys | ({"competing": events.competing} if events.competing else {}) | more
    states = [_states(c, values, sites) for c, (values, _) in zip(columns, found, strict=True)]
    for name, own in zip(names, states, strict=True):
        if len(own) > 2:
            raise InputError(
                f"the label {name!r} holds {listing(own)}; write every label's column with the "
                "same two values, such as 0 and 1, or no and yes"
            )
    yes = [yes_of(own, name, choice) for name, own in zip(names, states, strict=True)]
    positive = distinct(chain(*yes), category_key)
    for name, own in zip(names, states, strict=True):
        if {*map(category_key, own)} <= {*map(category_key, positive)}:
            raise InputError(
                f"the label {name!r} holds {listing(own)}, which both mean yes in other labels; "
                "write every label's column with the same two values, such as 0 and 1"
            )
    classes = distinct(chain(*states), category_key)
    return {"labels": names, "classes": classes, "positive": positive} | more


def _states(column: Profile, texts: Sequence[str], sites: int) -> list[str]:
    """Return a yes-or-no column's values. If only one answer occurs, the other is added."""
    values = distinct(texts, category_key)
    if not 0 < len(values) <= _MOST_STATES:
        raise InputError(
            f"the column {column.name!r} has {len(values)} distinct values; give --label a column "
            "that says yes or no, such as by 1 and 0"
        )
    if len(values) > 1:
        return values
    if any(not text.strip() for own in column.by_file[:sites] for text in own):
        raise InputError(
            f"the column {column.name!r} holds only {values[0]!r} and blanks, and a blank means "
            "that the outcome is not known; fill in the other outcome, such as with 0"
        )
    return ["0", *values] if means_event(values[0]) else [*values, "1"]


def hide_rare_events(keys: dict[str, Any], holders: Holders, rule: CellRule) -> None:
    """Replace the rare outcomes of survival, other than the event, by one catch-all in `keys`.

    The catch-all is a competing event if any of them is. The commonest censoring value stays.
    """
    others = [value for value in keys["classes"] if value not in keys["positive"]]
    counts = holders.by_category(others)
    held, competing = dict(zip(others, counts.sum(0), strict=True)), keys.get("competing", [])
    usual = max((value for value in others if value not in competing), key=held.__getitem__)
    rare = {value for value in others if held[value] < rule.people and value != usual}
    for key in ["classes"] * bool(rare) + ["competing"] * bool(rare.intersection(competing)):
        keys[key] = [*(value for value in keys[key] if value not in rare), catch_all()]


def labels_in(file: TableFile, data: Data) -> NDArray[Any]:
    """Return the labels, laid out as `Rows.y`, of those of a table's rows that have one."""
    reader = LabelReader(file, data, "optional")
    chunks = file.chunks(reader.columns) if reader.columns else ()
    y = np.concatenate([task_of(data).no_labels(0), *map(reader.read, chunks)])
    return np.asarray(y[is_labelled(y)])


def measure(
    survey: Survey,
    labels: Sequence[NDArray[Any]],
    rule: CellRule | None = None,
    extremes: tuple[Floats, Floats] | None = None,
) -> None:
    """Add to the survey the label's range, prevalence or time bins, and remarks on them.

    `extremes` has each patient's lowest and highest label or time. Without it, a row is a patient.
    """
    y = np.concatenate(list(labels))
    amounts = y[:, 0] if y.ndim == 2 else y
    rule = rule or CellRule.for_study(MIN_CELL, len(y))
    data, extremes = survey.outline, extremes or (amounts, amounts)
    name = repr(data.label) if data.label else "the label"
    if "label_range" in task_of(data).needed_keys:
        if len(y) == 0 or y.min() == y.max():
            raise InputError(f"{name} has one value, or none; choose a label that varies")
        codes = missing_codes(NumberCounts.of(y))
        remark = "{} holds {:.12g}, which is used as it is; if it means missing, remove those rows"
        survey.task_keys["label_range"] = rule.rounded_span(*extremes)
        survey.remarks += [remark.format(name, code) for code in codes]
    elif "labels" in task_of(data).needed_keys:
        for label, column in zip(data.labels, y.T, strict=True):
            if not ((column == 0).any() and (column == 1).any()):
                raise InputError(f"the label {label!r} is the same in all rows; leave it out")
        survey.task_keys["prevalence"] = rounded_share(float(np.nanmean(y)))
    else:
        _measure_times(survey, name, y, rule, extremes)


def _measure_times(
    survey: Survey, name: str, y: NDArray[Any], rule: CellRule, extremes: tuple[Floats, Floats]
) -> None:
    data = survey.outline
    times, event = y[:, 0], listing(data.positive_classes)
    if not y[:, 1].any():
        raise InputError(f"{name} has no events: no row holds {event}; check the column")
    if not times.any():
        raise InputError(f"every time in {data.time or 'the label'!r} is 0; check the column")
    longest = rule.span(*extremes, margin=_TIME_MARGIN)[1] or float(times.max())
    survey.task_keys["time_bins"] = _time_bins(times, y[:, 1] == 1, round_range(0.0, longest)[1])
    survey.task_keys["prevalence"] = rounded_share(float(y[:, 1].mean()))
    rest = [each for each in data.classes if each not in (*data.positive_classes, *data.competing)]
    competing = f", {listing(data.competing)} a competing event," if data.competing else ""
    if data.time:
        survey.remarks.append(
            f"in {name}, {event} is the event{competing} and {listing(rest)} censoring"
        )


def rounded_share(share: float) -> float:
    """Round a share, or its complement if smaller, to one figure, so that it reveals no count."""
    rarer = float(f"{max(1e-4, min(share, 1 - share)):.1g}")
    return rarer if share <= 0.5 else round(1 - rarer, 4)


def _time_bins(times: NDArray[Any], has_event: NDArray[Any], end: float) -> list[float]:
    """Return rounded bin edges up to `end`, with about equally many events in each bin."""
    count = min(_MOST_BINS, max(_FEWEST_BINS, int(has_event.sum()) // _EVENTS_IN_A_BIN))
    inner = np.quantile(times[has_event], np.arange(1, count) / count, method="higher")
    return sorted({*(at for time in inner if 0 < (at := float(f"{time:.2g}")) < end), end})


def label_pairs(
    sites: Sequence[TableFile], data: Data, columns: Sequence[str]
) -> Callable[[str], Iterator[tuple[LabelledCells, bool]]]:
    """Return a function that counts a column's (cell, label) pairs in each site's first rows.

    The function yields one count for each label column, with whether that label is a number.
    """
    sample: dict[str, list[str]] = {name: [] for name in (*columns, *data.label_columns)}
    for file in sites:
        for chunk in islice(file.chunks(list(sample)), 1):
            for name, texts in sample.items():
                texts += chunk[name][: math.ceil(_SAMPLED_ROWS / len(sites))]
    is_amount = {name: not data.classes or name == data.time for name in data.label_columns}
    return lambda column: (
        (LabelledCells.of(sample[column], sample[name]), is_amount[name]) for name in is_amount
    )
