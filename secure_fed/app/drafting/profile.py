"""Count what each column holds, across all the files."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from statistics import median

from secure_fed.app.drafting.spellings import same_spellings
from secure_fed.data import cells, markers
from secure_fed.data.table_file import TableFile
from secure_fed.study.keys.spelling import normalise

_MOST_PAIRS = 100_000  # of a value and a label: enough to judge a column by
_MOST_GRADES = 8  # among more numbers than this, a marker such as `-` means missing
_MOST_UNLABELLED_CODES = 2  # with more, the labels only mark some points of a scale


@dataclass
class Seen:
    """One file's part of a column: its value labels, and its counts of cells and (cell, label)."""

    labels: Mapping[str, str]
    cells: Counter[str] = field(default_factory=Counter)
    with_label: Counter[tuple[str, str]] = field(default_factory=Counter)


class FileCensus:
    """Counts the cells of the sites' files, and then of the target's."""

    def __init__(self, label: str) -> None:
        self._label, self._parts = label, defaultdict[str, list[Seen]](list)
        self._writes_na = False

    def count(self, file: TableFile, names: Sequence[str], *, is_site: bool) -> int:
        """Count the cells of these columns in one file, and return its number of rows."""
        file.require(names)
        found, rows = {name: Seen(file.value_labels(name)) for name in names}, 0
        for name, seen in found.items():
            self._parts[name].append(seen)
        for chunk in file.chunks(names):
            rows += len(chunk.lines)
            for name, seen in found.items():
                seen.cells.update(chunk[name])
                pairs = sum(len(part.with_label) for part in self._parts[name])
                if is_site and pairs < _MOST_PAIRS:
                    seen.with_label.update(zip(chunk[name], chunk[self._label], strict=True))
        self._writes_na |= any(map(_has_na_among_numbers, found.values()))
        return rows

    def profile(self, name: str) -> "Profile":
        """Return a column's profile and free its counts, so call this once for each column."""
        return Profile(name, self._parts.pop(name), writes_na=self._writes_na)


class Profile:
    """One column's cells across all files, sorted into numbers, words and missing markers.

    Cells are spelt as the study will spell them, which may be by their value labels. `writes_na`
    says whether the files have `NA` for a missing number, as R writes it.
    """

    def __init__(self, name: str, parts: Sequence[Seen], *, writes_na: bool = False) -> None:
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
        self.present: Counter[str] = Counter()
        for counts in self.by_file:
            self.present.update(counts)
        self.rows = self.present.total()
        self.numbers: Counter[float] = Counter()  # a censored value counts as its limit
        self.censored: Counter[str] = Counter()
        self.words: Counter[str] = Counter()
        self.amounts: dict[str, float] = {}  # the number in each cell that has one
        usual = []
        for text, count in self.present.items():
            if found := cells.amount(text):
                self.amounts[text] = found[0]
                self.numbers[found[0]] += count
                if found[1]:
                    self.censored[text] = count
            elif cells.is_missing(text):
                usual.append(text)
            else:
                self.words[text] = count
        self.real_markers = self._real_among(usual, writes_na)
        self.markers = [text for text in usual if text.strip() and text not in self.real_markers]
        for text in usual:
            if text in self.real_markers:
                self.words[text] = self.present[text]
            else:
                del self.present[text]

    def _real_among(self, usual: Sequence[str], writes_na: bool) -> list[str]:
        """Return those of the usual missing markers that are real values in this column.

        Where only the data's owner could tell, the marker is kept as a value, which loses no row.
        """
        if len(self.numbers) > _MOST_GRADES or not any(map(str.strip, usual)):
            return []
        others = [
            text for text in self.present if text not in usual and not cells.is_gap_word(text)
        ]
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

    def _respelt(self, file: int) -> Counter[str]:
        if not self._parts[file].labels and not self.same:
            return self._parts[file].cells
        counts: Counter[str] = Counter()
        for text, count in self._parts[file].cells.items():
            counts[self.spelt(file, text)] += count
        return counts

    def with_label(self, label: "Profile") -> Counter[tuple[str, str]]:
        """Count each (cell, label) pair in a sample of the sites' rows."""
        pairs: Counter[tuple[str, str]] = Counter()
        for file, part in enumerate(self._parts):
            for (text, other), count in part.with_label.items():
                pairs[self._unmistaken(file, text), label._unmistaken(file, other)] += count
        return pairs

    def _unmistaken(self, file: int, text: str) -> str:
        """Return the cell's spelling, in brackets if it is a real value that looks missing."""
        spelt = self.spelt(file, text)
        return f"[{spelt}]" if spelt in self.real_markers else spelt

    @cached_property
    def percentages(self) -> list[str]:
        """The cells that show a percent sign."""
        return [text for text in self.amounts if "%" in text]

    @cached_property
    def has_fractions(self) -> bool:
        """Whether the plain numbers beside this column's percentages write 45% as 0.45."""
        shown = _typical(self.percentages)
        plain = shown and _typical(text for text in self.present if not cells.is_percentage(text))
        return bool(shown and plain and math.log10(shown / plain) > 1)

    @cached_property
    def is_whole(self) -> bool:
        return all(value.is_integer() for value in self.numbers)

    @cached_property
    def values_by_file(self) -> list[Counter[str]]:
        """Each file's cells that are not missing, normalised."""
        found = [Counter[str]() for _ in self.by_file]
        for values, counts in zip(found, self.by_file, strict=True):
            for text, count in counts.items():
                if text in self.present:
                    values[normalise(text)] += count
        return found

    @cached_property
    def files_with(self) -> Counter[str]:
        """In how many files each normalised value occurs."""
        return Counter(value for values in self.values_by_file for value in values)


def _typical(texts: Iterable[str]) -> float | None:
    values = [abs(value) for text in texts if (value := cells.exact(text))]
    real = [value for value in values if not cells.looks_like_missing_code(value)]
    return median(real) if real else None


def _has_na_among_numbers(part: Seen) -> bool:
    first = (cells.number(text) is not None for text in islice(part.cells, 20))
    return "NA" in part.cells and sum(first) >= min(len(part.cells) - 1, 15) > 1


def _is_coded(part: Seen) -> bool:
    """Return whether the value labels name the categories, and not just a few special codes."""
    codes = {normalise(text) for text in part.cells} - cells.MISSING
    named = {
        code for code in codes & part.labels.keys() if not cells.is_gap_word(part.labels[code])
    }
    unnamed = codes - part.labels.keys()
    return len(unnamed) <= _MOST_UNLABELLED_CODES and len(named) > len(unnamed)
