"""Count the people who have each of a column's values, file by file."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray

from secure_fed.app.drafting.profile import Profile
from secure_fed.data.table_file import TableFile
from secure_fed.study.keys.spelling import category_key, normalise

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class _Part:
    """One file's distinct cells, with each row's index among them and its person's number."""

    texts: Sequence[str]
    places: Counts
    people: Counts


class Holders:
    """Counts the people in one column: patients if the rows name them, and otherwise rows.

    There is one part for each of the sites' files in `names`, and then perhaps the target's.
    """

    def __init__(self, parts: Sequence[_Part], names: Sequence[str]) -> None:
        self.names, self._parts, self._sites = names, parts, parts[: len(names)]

    def by_category(self, values: Sequence[str]) -> Counts:
        """Count the people who have each of these values, as an array of (sites, values)."""
        return self._by_group(place_finder(values), len(values))

    def _by_group(self, group_of: Callable[[str], int], groups: int) -> Counts:
        """Count each group's people as (sites, groups). Group -1 is not counted."""
        found = np.zeros((len(self._sites), groups), np.int64)
        for site, part in enumerate(self._sites):
            of_row = np.array(list(map(group_of, part.texts)), np.int64)[part.places]
            pairs = np.unique((part.people * groups + of_row)[of_row >= 0])
            found[site] = np.bincount(pairs % groups, minlength=groups)
        return found

    def having(self, test: Callable[[str], bool]) -> Counts:
        """Count, at each site, the people with a cell that passes the test."""
        return self._by_group(lambda text: 0 if test(text) else -1, 1)[:, 0]

    @property
    def everyone(self) -> Counts:
        """The number of people at each site."""
        return self.having(lambda _: True)

    def values(self, value_of: Callable[[str], float]) -> list[Floats]:
        """Return each site's values, one a row, without the cells for which `value_of` is NaN."""
        return [values for values, _ in _known(self._sites, value_of)]

    def extremes(
        self, value_of: Callable[[str], float], *, sites_only: bool = False
    ) -> tuple[Floats, Floats]:
        """Return each person's lowest value, and each person's highest."""
        lowest, highest = [], []
        for values, people in _known(self._sites if sites_only else self._parts, value_of):
            order = np.lexsort((values, people))
            _, first, rows = np.unique(people[order], return_index=True, return_counts=True)
            lowest.append(values[order][first])
            highest.append(values[order][first + rows - 1])
        return np.concatenate(lowest), np.concatenate(highest)


def place_finder(values: Sequence[str]) -> Callable[[str], int]:
    """Return a function that gives a cell's index among these values, or -1."""
    places = {category_key(value): place for place, value in enumerate(values)}
    return lambda text: places.get(category_key(text), -1)


def _known(
    parts: Iterable[_Part], value_of: Callable[[str], float]
) -> Iterator[tuple[Floats, Counts]]:
    for part in parts:
        values = np.array(list(map(value_of, part.texts)), np.float64)[part.places]
        yield values[~np.isnan(values)], part.people[~np.isnan(values)]


class People:
    """Maps rows to people. It reads the files a second time only if they name their patients."""

    def __init__(
        self, files: Sequence[TableFile], sites: int, names: Sequence[str], patient: str | None
    ) -> None:
        self._names = [file.path.name for file in files[:sites]]
        self._read = [
            _read(file, [name for name in names if name in file], patient)
            if patient and patient in file
            else {}
            for file in files
        ]

    def of(self, column: Profile) -> Holders:
        """Return the holders of a column's cells, spelt as the profile spells them."""
        parts = []
        for place, counts in enumerate(column.by_file):
            if part := self._read[place].get(column.name):
                texts = [column.spelt(place, text) for text in part.texts]
                parts.append(_Part(texts, part.places, part.people))
            else:
                places = np.repeat(np.arange(len(counts)), list(counts.values()))
                parts.append(_Part(list(counts), places, np.arange(len(places))))
        return Holders(parts, self._names)


def _read(file: TableFile, names: Sequence[str], patient: str) -> dict[str, _Part]:
    numbers = {name: defaultdict[str, int](count().__next__) for name in {*names, patient}}
    pieces: dict[str, list[Counts]] = {name: [] for name in numbers}
    for chunk in file.chunks(list(numbers)):
        for name, number in numbers.items():
            pieces[name].append(np.fromiter(map(number.__getitem__, chunk[name]), np.int64))
    _, person = np.unique(list(map(normalise, numbers[patient])), return_inverse=True)
    people = person[np.concatenate(pieces[patient])]
    return {
        name: _Part(list(numbers[name]), np.concatenate(pieces[name]), people) for name in names
    }
