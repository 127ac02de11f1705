"""Draft what a study predicts: its task's keys, from the user's choice and the sites' labels."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secure_fed.app.drafting.disclosure import MIN_CELL, CellRule, round_range
from secure_fed.app.drafting.holders import Floats
from secure_fed.app.drafting.missing import missing_codes
from secure_fed.app.drafting.survey import Survey, distinct
from secure_fed.data import cells
from secure_fed.data.labels import LabelReader, no_labels
from secure_fed.data.rows import is_labelled
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError
from secure_fed.plan.tasks import TASKS
from secure_fed.schema.data_keys import MAX_LABELS, Data
from secure_fed.schema.spelling import listing, normalise

_MOST_STATES = 10  # of an event's column
_EVENTS_IN_A_BIN, _FEWEST_BINS, _MOST_BINS = 15, 3, 10
_TIME_MARGIN = 3  # wide, since an event after the last bin counts as censored
_SAMPLED_ROWS = 5000
_YES = re.compile(
    r"(\d ?[:=] ?)?(y(es)?|t(rue)?|pos(itive)?|present|checked|event|dead|death|died|deceased"
    r"|expired|fail(ed|ure)|relapsed?|recurr\w+|progress\w+|ja|oui|s[ií])"
)
_CENSORING = re.compile(r"cnsr|(is.?)?censor(ed|ing)?|(is.?)?alive")


@dataclass(frozen=True)
class Choice:
    """What the user asked `init` to predict. With no labels, the label is guessed."""

    task: str = "classification"
    labels: Sequence[str] = ()
    time: str | None = None
    method: str | None = None
    is_analysis: bool = False  # whether the method has no network, as glm has none
    min_cell: int = MIN_CELL
    window: tuple[float, float] | None = None  # for images of over 8 bits

    @classmethod
    def of(cls, task: str | None, labels: Sequence[str], time: str | None) -> "Choice":
        """A time implies survival, and several labels multilabel."""
        implied = "survival" if time else "multilabel" if len(labels) > 1 else "classification"
        task = task or implied
        if task not in TASKS:
            raise InputError(f"--task is {task!r:.60}; give one of {', '.join(TASKS)}")
        if time and task != "survival":
            raise InputError(f"--time is for survival, not {task}; leave it out")
        if len(labels) > (MAX_LABELS if task == "multilabel" else 1):
            raise InputError(
                f"--label is given {len(labels)} times; give it once, or up to {MAX_LABELS} times "
                "with --task multilabel"
            )
        return cls(task, labels, time)

    def columns(self, site: TableFile, guess: Callable[[], str]) -> list[str]:
        """The labels, and then any time. A multilabel's may be one list with commas."""
        labels = list(self.labels)
        if self.task == "multilabel":
            parts = ([text] if text in site else text.split(",") for text in labels)
            labels = [name for names in parts for name in names]
            if len(labels) < 2:
                raise InputError("multilabel needs several columns; give --label for each")
        if self.task == "survival" and not (self.time and labels):
            raise InputError(
                "survival needs two columns; give --time for the time that a row was followed, "
                "and --label for whether that ended in the event"
            )
        names = [*(labels or [guess()]), *([self.time] if self.time else [])]
        for name, count in Counter(map(normalise, names)).items():
            if count > 1:
                raise InputError(f"--label and --time name {name!r} twice; name each column once")
        return names


def label_keys(
    task: str, names: Sequence[str], spellings: Sequence[Sequence[str]]
) -> dict[str, Any]:
    """The keys that say how to read these columns, given each one's cells at the sites."""
    if task == "regression":
        return {"label": names[0]}
    if task == "survival":
        classes, positive = _two_sides(names[0], spellings[0], can_invert=True)
        return {"time": names[1], "label": names[0], "classes": classes, "positive": positive}
    sides = [_two_sides(name, texts) for name, texts in zip(names, spellings, strict=True)]
    positive = distinct(text for _, own in sides for text in own)
    for name, (classes, own) in zip(names, sides, strict=True):
        if len(classes) > 2 or len({*map(normalise, classes)} & {*map(normalise, positive)}) > 1:
            raise InputError(
                f"the label {name!r} holds {listing(classes)}; write every label's column with "
                f"the same two values, such as 0 and 1, or no and {own[0]}"
            )
    classes = distinct(text for own, _ in sides for text in own)
    return {"labels": list(names), "classes": classes, "positive": positive}


def _two_sides(
    name: str, texts: Sequence[str], *, can_invert: bool = False
) -> tuple[list[str], list[str]]:
    """A column's values, and those that mean yes. If it shows one side only, the other is added."""
    values = distinct(texts)
    if not 0 < len(values) <= _MOST_STATES:
        raise InputError(
            f"the column {name!r} has {len(values)} distinct values; give --label a column that "
            "says yes or no, such as by 1 and 0"
        )
    yes = [value for value in values if _YES.fullmatch(normalise(value))]
    if len(values) == 1:
        is_yes = bool(yes) or (cells.number(values[0]) or 0) > 0
        values, yes = (["0", *values], values) if is_yes else ([*values, "1"], ["1"])
    yes = yes if 0 < len(yes) < len(values) else values[-1:]
    if can_invert and _CENSORING.fullmatch(normalise(name)):
        are_codes = cells.number(values[0]) is not None
        yes = values[:1] if are_codes else [value for value in values if value not in yes]
    return values, yes


def labels_in(file: TableFile, data: Data) -> Tensor:
    """`Rows.y` of those of a table's rows that have a label."""
    reader = LabelReader(file, data, "optional")
    chunks = file.chunks(reader.columns) if reader.columns else ()
    y = torch.cat([no_labels(data, 0), *map(reader.read, chunks)])
    return y[is_labelled(y)]


def measure(
    survey: Survey,
    labels: Sequence[Tensor],
    rule: CellRule | None = None,
    extremes: tuple[Floats, Floats] | None = None,
) -> None:
    """Add the keys that follow from the sites' labels, and remarks on them.

    `extremes` has each patient's lowest and highest label or time. Without it, a row is a patient.
    """
    y = torch.cat(list(labels))
    amounts = (y[:, 0] if y.ndim == 2 else y).numpy()
    rule = rule or CellRule.for_study(MIN_CELL, len(y))
    keys, remarks = _measured(survey.outline, y, rule, extremes or (amounts, amounts))
    survey.task_keys |= keys
    survey.remarks += remarks


def _measured(
    data: Data, y: Tensor, rule: CellRule, extremes: tuple[Floats, Floats]
) -> tuple[dict[str, Any], list[str]]:
    name = repr(data.label) if data.label else "the label"
    if data.task == "regression":
        if len(y) == 0 or y.min() == y.max():
            raise InputError(f"{name} has one value, or none; choose a label that varies")
        codes = missing_codes(Counter(y.tolist()))
        remark = "{} holds {:.12g}, which is used as it is; if it means missing, remove those rows"
        span = rule.rounded_span(*extremes)
        return {"label_range": span}, [remark.format(name, code) for code in codes]
    if data.task == "multilabel":
        for label, column in zip(data.labels, y.T, strict=True):
            if not ((column == 0).any() and (column == 1).any()):
                raise InputError(f"the label {label!r} is the same in all rows; leave it out")
        return {"prevalence": rounded_share(float(y.nanmean()))}, []
    times, event = y[:, 0], listing(data.positive_classes)
    if not y[:, 1].any():
        raise InputError(f"{name} has no events: no row holds {event}; check the column")
    if not times.any():
        raise InputError(f"every time in {data.time or 'the label'!r} is 0; check the column")
    longest = rule.span(*extremes, margin=_TIME_MARGIN)[1] or float(times.max())
    keys = {
        "time_bins": _time_bins(times, y[:, 1] == 1, round_range(0.0, longest)[1]),
        "prevalence": rounded_share(float(y[:, 1].mean())),
    }
    remark = f"in {name}, {event} is the event and all else censoring; if not, set data.positive"
    return keys, [remark] * bool(data.time)


def rounded_share(share: float) -> float:
    """To one significant figure of it or of the rest, so that the study quotes no count."""
    rarer = float(f"{max(1e-4, min(share, 1 - share)):.1g}")
    return rarer if share <= 0.5 else round(1 - rarer, 4)


def _time_bins(times: Tensor, has_event: Tensor, end: float) -> list[float]:
    """Round times, with about as many events between each two. The last is `end`."""
    count = min(_MOST_BINS, max(_FEWEST_BINS, int(has_event.sum()) // _EVENTS_IN_A_BIN))
    inner = np.quantile(times[has_event].numpy(), np.arange(1, count) / count, method="higher")
    return sorted({*(at for time in inner if 0 < (at := float(f"{time:.2g}")) < end), end})


def label_pairs(
    sites: Sequence[TableFile], data: Data, columns: Sequence[str]
) -> Callable[[str], Iterator[Counter[tuple[str, str]]]]:
    """For a column, how often each of its cells stands beside each side of each label.

    A number's sides are below and above its median. It reads the first rows of each site.
    """
    sample: dict[str, list[str]] = {name: [] for name in (*columns, *data.label_columns)}
    for file in sites:
        for chunk in islice(file.chunks(list(sample)), 1):
            for name, texts in sample.items():
                texts += chunk[name][: math.ceil(_SAMPLED_ROWS / len(sites))]
    sides = [
        _halves(sample[name]) if data.task == "regression" or name == data.time else sample[name]
        for name in data.label_columns
    ]
    return lambda column: (Counter(zip(sample[column], own, strict=True)) for own in sides)


def _halves(texts: Sequence[str]) -> list[str]:
    values = np.array([cells.number(text) for text in texts], np.float64)
    middle = np.median(np.unique(values[~np.isnan(values)])) if not np.isnan(values).all() else 0
    return ["" if math.isnan(value) else str(value > middle) for value in values]
