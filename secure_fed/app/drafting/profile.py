"""Count what each column holds, across all the files."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from statistics import median

import numpy as np

from secure_fed.app.drafting.cell_counts import CellCounts
from secure_fed.app.drafting.file_cells import FileCells
from secure_fed.app.drafting.leaks import LabelledCells
from secure_fed.app.drafting.number_counts import Counts, NumberCounts
from secure_fed.app.drafting.spellings import same_spellings
from secure_fed.data import cells, markers
from secure_fed.data.formats.coded import CodedCells, Numbering, first_seen
from secure_fed.data.formats.packed import Indices, among, taken
from secure_fed.data.table_file import TableFile
from secure_fed.study.keys.spelling import normalise

_MOST_PAIRS = 100_000  # of a value and a label: enough to judge a column by
_MOST_GRADES = 8  # among more numbers than this, a marker such as `-` means missing
_MOST_UNLABELLED_CODES = 2  # with more, the labels only mark some points of a scale


class FileCensus:
    """Counts the cells of the sites' files, and then of the target's."""

    def __init__(self, label: str) -> None:
        self._label, self._parts = label, defaultdict[str, list[FileCells]](list)
        self._writes_na = False

    def count(self, file: TableFile, names: Sequence[str], *, is_site: bool) -> int:
        """Count the cells of these columns in one file, and return its number of rows."""
        file.require(names)
        found, rows = {name: FileCells(file.value_labels(name)) for name in names}, 0
        for name, seen in found.items():
            self._parts[name].append(seen)
        labels = Numbering()
        for chunk in file.chunks(names):
            rows += len(chunk.lines)
            label = None
            for name, seen in found.items():
                if is_site and sum(part.pairs for part in self._parts[name]) < _MOST_PAIRS:
                    label = label or (own := chunk.coded(self._label), labels.of(own.distinct))
                    seen.add_pairs(chunk.coded(name), *label)
                else:
                    seen.add(chunk.coded(name))
        self._writes_na |= any(map(_has_na_among_numbers, found.values()))
        return rows

    def profile(self, name: str) -> "Profile":
        """Return a column's profile and free its counts, so call this once for each column."""
        return Profile(name, self._parts.pop(name), writes_na=self._writes_na)


class Profile:
    """One column's cells across all files, sorted into numbers, words and missing markers.

    Cells are spelt as the study will spell them, which may be by their value labels. `writes_na`
    says whether the files have `NA` for a missing number, as R writes it.

    Attributes:
        texts: Each distinct cell, missing or not.
        counts: The rows that have each of the `texts`.
        amounts: The number in each of the `texts`, or NaN. A censored value counts as its limit.
        present: The rows that have each cell that is not missing.
        is_present: Which of the `texts` those are.
        gaps: The other cells.
    """

    def __init__(self, name: str, parts: Sequence[FileCells], *, writes_na: bool = False) -> None:
        self.name, self._parts = name, parts
        self.same: dict[str, str] = {}  # a cell, and the spelling that stands for it
        self.is_coded = any(_is_coded(part) for part in parts if part.labels)
        # A site that has the bare codes could not match the words.
        self.by_labels = self.is_coded and not any(
            cells.number(text) is not None for p in parts if not p.labels for text in p.cells
        )
        self.by_file = [self._respelt(number) for number in range(len(parts))]
        self.same = same_spellings(self.by_file)
        if self.same:
            self.by_file = [self._respelt(number) for number in range(len(parts))]
        every, self._places = CellCounts.sum_of(self.by_file)
        self.texts, self.counts, self.rows = every.texts, every.counts, every.total()
        self.amounts, self.censored = cells.numbers(self.texts), Counter[str]()
        self._worded = self._read_worded_amounts()
        self.numbers = NumberCounts.of(self.amounts, self.counts)
        is_word = np.isnan(self.amounts)
        words = every.where(is_word)
        is_usual = among(cells.normalised(words.texts), cells.MISSING)
        usual = words.where(is_usual).texts
        self.real_markers = self._real_among(usual, writes_na)
        self.markers = [text for text in usual if text.strip() and text not in self.real_markers]
        self.gaps, self.is_present = set(usual) - set(self.real_markers), np.ones(len(every), bool)
        self.is_present[np.flatnonzero(is_word)[is_usual]] = [t not in self.gaps for t in usual]
        self.present, self.words = (
            every.where(self.is_present),
            every.where(is_word & self.is_present),
        )

    def _read_worded_amounts(self) -> list[str]:
        """Add such cells as `<5` and `45%` to `amounts` and to `censored`, and return them."""
        places, worded = np.flatnonzero(np.isnan(self.amounts)), list[str]()
        if not cells.may_have_amounts(words := taken(self.texts, places)):
            return worded
        for place, text in zip(places.tolist(), words, strict=True):
            if found := cells.amount(text):
                self.amounts[place] = found[0]
                worded.append(text)
                if found[1]:
                    self.censored[text] = int(self.counts[place])
        return worded

    def counted_in(self, file: int) -> tuple[Indices, Counts]:
        """Return the places in `texts` of a file's distinct cells, and the rows that have each."""
        return self._places[file], self.by_file[file].counts

    def places_of(self, file: int, texts: Iterable[str]) -> Indices:
        """Return the places in `texts` of some cells, as the file with this index spells them."""
        places = dict(zip(self.by_file[file], self._places[file].tolist(), strict=True))
        return np.array([places[self.spelt(file, text)] for text in texts], np.intp)

    def _real_among(self, usual: Sequence[str], writes_na: bool) -> list[str]:
        """Return those of the usual missing markers that are real values in this column.

        Where only the data's owner could tell, the marker is kept as a value, which loses no row.
        """
        if len(self.numbers) > _MOST_GRADES or not any(map(str.strip, usual)):
            return []
        others = [text for text in self.texts if text not in usual and not cells.is_gap_word(text)]
        is_na_a_gap = writes_na and all(map(str.strip, usual))
        is_value = markers.is_surely_a_value if is_na_a_gap else markers.may_be_a_value
        return [text for text in usual if is_value(text, others[:1000], self.name)]

    def spelt(self, file: int, text: str) -> str:
        """Return the study's spelling of a cell from the file with this index."""
        labels = self._parts[file].labels
        word = labels.get(normalise(text)) if labels else None
        if word and (self.by_labels or cells.is_missing(word) or cells.is_gap_word(word)):
            text = word
        return self.same.get(text, text)

    def _respelt(self, file: int) -> CellCounts:
        own = self._parts[file].cells
        if not self._parts[file].labels and not self.same:
            return own
        spelt = CodedCells.of([self.spelt(file, text) for text in own])
        return CellCounts(spelt.distinct, np.bincount(spelt.places, own.counts).astype(np.int64))

    def with_label(self, label: "Profile") -> LabelledCells:
        """Count each (cell, label) pair in a sample of the sites' rows."""
        found = []
        for file, part in enumerate(self._parts):
            if part.pairs:
                own, other, counts = part.with_label()
                found.append(
                    (self._places_of_all(file)[own], label._places_of_all(file)[other], counts)
                )
        own, other, counts = map(np.concatenate, zip(*found, strict=True))
        return LabelledCells(self._unmistaken(own), label._unmistaken(other), counts)

    def _places_of_all(self, file: int) -> Indices:
        """Return the places in `texts` of a file's cells, which it may spell in several ways."""
        is_respelt = self._parts[file].labels or self.same
        return self.places_of(file, self._parts[file].cells) if is_respelt else self._places[file]

    def _unmistaken(self, places: Indices) -> CodedCells:
        """Return these `texts`, with brackets around a real value that looks missing."""
        used, own = first_seen(places)
        texts = taken(self.texts, used)
        if self.real_markers:
            texts = [f"[{text}]" if text in self.real_markers else text for text in texts]
        return CodedCells(texts, own)

    @cached_property
    def percentages(self) -> list[str]:
        """The cells that show a percent sign."""
        return [text for text in self._worded if "%" in text]

    @property
    def has_durations(self) -> bool:
        """Whether some cell is a length of time, such as `36:30:00`."""
        return any(":" in text for text in self._worded)

    @cached_property
    def has_fractions(self) -> bool:
        """Whether the plain numbers beside this column's percentages write 45% as 0.45."""
        shown = _typical(self.percentages)
        plain = shown and _typical(text for text in self.present if not cells.is_percentage(text))
        return bool(shown and plain and math.log10(shown / plain) > 1)

    @cached_property
    def is_whole(self) -> bool:
        return self.numbers.is_whole

    @cached_property
    def _values(self) -> tuple[Sequence[str], list[tuple[Indices, Counts]]]:
        """The normalised cells, and each file's places among them with their rows."""
        keys, found = CodedCells.of(cells.normalised(self.texts)), []
        for places, counts in map(self.counted_in, range(len(self.by_file))):
            own, groups = first_seen(keys.places[places[kept := self.is_present[places]]])
            found.append((own, np.bincount(groups, counts[kept]).astype(np.int64)))
        return keys.distinct, found

    @cached_property
    def values_by_file(self) -> list[CellCounts]:
        """Each file's cells that are not missing, normalised."""
        keys, found = self._values
        return [CellCounts(taken(keys, own), rows) for own, rows in found]

    @cached_property
    def files_with(self) -> CellCounts:
        """In how many files each normalised value occurs."""
        keys, found = self._values
        files = np.bincount(np.concatenate([own for own, _ in found]), minlength=len(keys))
        return CellCounts(keys, files).where(files > 0)


def _typical(texts: Iterable[str]) -> float | None:
    values = [abs(value) for text in texts if (value := cells.exact(text))]
    real = [value for value in values if not cells.looks_like_missing_code(value)]
    return median(real) if real else None


def _has_na_among_numbers(part: FileCells) -> bool:
    first = (cells.number(text) is not None for text in islice(part.cells, 20))
    return "NA" in part.cells.texts and sum(first) >= min(len(part.cells) - 1, 15) > 1


def _is_coded(part: FileCells) -> bool:
    """Return whether the value labels name the categories, and not just a few special codes."""
    codes = {normalise(text) for text in part.cells} - cells.MISSING
    named = {
        code for code in codes & part.labels.keys() if not cells.is_gap_word(part.labels[code])
    }
    unnamed = codes - part.labels.keys()
    return len(unnamed) <= _MOST_UNLABELLED_CODES and len(named) > len(unnamed)
