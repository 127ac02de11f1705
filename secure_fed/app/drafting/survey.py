"""The record of what `init` found in the data files."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from secure_fed.app.drafting.encoders import DraftedEncoder
from secure_fed.data import cells
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import MAX_CLASSES, Column, Data, FileLayout
from secure_fed.study.keys.spelling import normalise


@dataclass
class Survey:
    """What the files showed. It is filled in step by step, and then rendered as the study."""

    site_rows: list[int]  # patients, if `patient` is set
    classes: list[str]
    target_rows: int = 0
    target_labelled: bool = False
    evaluation: Path | None = None
    label: str | None = None
    id: str | None = None
    patient: str | None = None
    encoding: str = "utf-8"
    columns: dict[str, Column] = field(default_factory=dict)
    image_size: int = 0
    crop: int | None = None  # the side of the crops that a network for masks trains on
    channels: int = 0
    window: list[float] | None = None
    shape: list[int] = field(default_factory=list)  # of a window or an embedding
    centres: list[float] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)
    scaling: str | None = None
    epochs: int = 1  # for signals, whose declared patients do not show their number of windows
    image: str | None = None  # the column of paths
    text: str | None = None  # the column of texts
    encoder: DraftedEncoder | None = None  # if it is not the default
    task_keys: dict[str, Any] = field(default_factory=dict)  # of `[data]`, beyond those above
    on_network: str | None = None  # a remark, if the default network is kept
    stains_differ: bool = False  # whether each party's large images have a tint of their own
    rarest_share: float | None = None  # of the sites' rows, for the rarest class; never written
    has_summed_ranges: bool = False  # from an earlier study's statistics
    min_cell: int = 10
    model_columns: list[str] = field(default_factory=list)  # of a regression, unless it has all
    layouts: list[FileLayout] = field(default_factory=list)  # of the sites' files
    flags: set[str] = field(default_factory=set)  # the columns that hold only 0 and 1
    remarks: list[str] = field(default_factory=list)  # printed, and written in the study
    private_remarks: list[str] = field(default_factory=list)  # printed only: a site's own counts

    @property
    def outline(self) -> Data:
        """The part of the study's `[data]` section that is needed to read its labels."""
        return Data(kind="table", **self.task_keys)


def distinct(texts: Iterable[str], key_of: Callable[[str], str] = normalise) -> list[str]:
    """Return one spelling of each value, sorted: the grade `-`, then numbers, then words."""
    spellings: dict[str, str] = {}
    for text in texts:
        key = key_of(text)
        spellings.setdefault(key, text.strip() if cells.number(key) is None else key)
    numbers = {key: cells.number(key) for key in spellings}
    order = sorted(spellings, key=lambda k: (k != "-", numbers[k] is None, numbers[k] or 0, k))
    return [spellings[key] for key in order]


def classes_of(
    texts: Iterable[str], where: str, key_of: Callable[[str], str] = normalise
) -> list[str]:
    """Return a label's distinct values. Raise `InputError` if they are too few or too many."""
    classes = distinct(texts, key_of)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{where} has {len(classes)} distinct values across the sites; "
            f"choose a label with 2 to {MAX_CLASSES} classes, or give --task regression"
        )
    return classes


def rarest(counts: Counter[str]) -> float:
    """Return the rarest class's share of the rows, given a count of each spelling of the label."""
    merged = Counter[str]()
    for text, count in counts.items():
        merged[normalise(text)] += count
    return min(merged.values()) / merged.total()
