"""Count the people who have each of a column's values, file by file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from secure_fed.app.drafting.number_counts import Counts, Floats
from secure_fed.app.drafting.profile import Profile
from secure_fed.data.formats.coded import CodedCells, Numbering
from secure_fed.data.formats.packed import Indices
from secure_fed.data.table_file import TableFile
from secure_fed.study.keys.spelling import category_key, normalise


@dataclass(frozen=True)
class _AnonymousRows:
    """A file in which each row is a person: its cells' places in `texts`, and each one's rows."""

    places: Indices
    counts: Counts

    def people_in(self, group_of: Indices, groups: int) -> Counts:
        return np.bincount(group_of[self.places] + 1, self.counts, groups + 1)[1:].astype(np.int64)

    def values(self, amounts: Floats) -> Floats:
        own = amounts[self.places]
        return np.repeat(own, self.counts * ~np.isnan(own))

    def extremes(self, amounts: Floats, most: int) -> tuple[Floats, Floats]:
        values = _AnonymousRows(self.places, self.counts.clip(max=most)).values(amounts)
        return values, values


@dataclass(frozen=True)
class _PatientsRows:
    """A file that names its patients: each row's place in `texts`, and its patient's number."""

    places: Indices
    people: Indices

    def people_in(self, group_of: Indices, groups: int) -> Counts:
        of_row = group_of[self.places]
        pairs = np.sort((self.people * groups + of_row)[of_row >= 0])
        return np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % groups, minlength=groups)

    def values(self, amounts: Floats) -> Floats:
        own = amounts[self.places]
        return own[~np.isnan(own)]

    def extremes(self, amounts: Floats, most: int) -> tuple[Floats, Floats]:
        lowest, highest = np.full((2, self.people.max() + 1), np.nan)
        np.fmin.at(lowest, self.people, amounts[self.places])
        np.fmax.at(highest, self.people, amounts[self.places])
        return lowest[~np.isnan(lowest)], highest[~np.isnan(highest)]


class Holders:
    """Counts the people in one column: patients if the rows name them, and otherwise rows.

    There is one part for each of the sites' files in `names`, and then perhaps the target's. An
    argument `amounts` has a number, or NaN, for each of the column's distinct `texts`.
    """

    def __init__(
        self,
        texts: Sequence[str],
        parts: Sequence[_AnonymousRows | _PatientsRows],
        names: list[str],
    ) -> None:
        self.texts, self.names, self._parts, self._sites = texts, names, parts, parts[: len(names)]

    def by_category(self, values: Sequence[str]) -> Counts:
        """Count the people who have each of these values, as an array of (sites, values)."""
        group_of = np.array(list(map(place_finder(values), self.texts)), np.intp)
        return np.array([part.people_in(group_of, len(values)) for part in self._sites])

    def having(self, test: Callable[[str], bool]) -> Counts:
        """Count, at each site, the people with a cell that passes the test."""
        return self.having_any(np.array(list(map(test, self.texts)), bool))

    def having_any(self, is_chosen: NDArray[np.bool_]) -> Counts:
        """Count, at each site, the people with one of the chosen `texts`."""
        return np.array([part.people_in(is_chosen - 1, 1)[0] for part in self._sites])

    @cached_property
    def everyone(self) -> Counts:
        """The number of people at each site."""
        return self.having_any(np.ones(len(self.texts), bool))

    def values(self, amounts: Floats) -> list[Floats]:
        """Return each site's values, one a row, without the cells whose amount is NaN."""
        return [part.values(amounts) for part in self._sites]

    def extremes(
        self, amounts: Floats, most: int, *, sites_only: bool = False
    ) -> tuple[Floats, Floats]:
        """Return the `most` lowest of each person's lowest value, and the same of the highest."""
        parts = self._sites if sites_only else self._parts
        lowest, highest = zip(*(part.extremes(amounts, most) for part in parts), strict=True)
        return np.sort(np.concatenate(lowest))[:most], np.sort(np.concatenate(highest))[-most:]


def place_finder(values: Sequence[str]) -> Callable[[str], int]:
    """Return a function that gives a cell's index among these values, or -1."""
    places = {category_key(value): place for place, value in enumerate(values)}
    return lambda text: places.get(category_key(text), -1)


class People:
    """Maps rows to people. It reads the files a second time only if they name their patients."""

    def __init__(
        self, files: Sequence[TableFile], sites: int, names: Sequence[str], patient: str | None
    ) -> None:
        self._names = [file.path.name for file in files[:sites]]
        self._read = [
            _read(file, filter(file.__contains__, names), patient)
            if patient and patient in file
            else {}
            for file in files
        ]

    def of(self, column: Profile) -> Holders:
        """Return the holders of a column's cells, spelt as the profile spells them."""
        parts: list[_AnonymousRows | _PatientsRows] = []
        for file in range(len(column.by_file)):
            if found := self._read[file].get(column.name):
                own, people = found
                parts.append(
                    _PatientsRows(column.places_of(file, own.distinct)[own.places], people)
                )
            else:
                parts.append(_AnonymousRows(*column.counted_in(file)))
        return Holders(column.texts, parts, self._names)


def _read(
    file: TableFile, names: Iterable[str], patient: str
) -> dict[str, tuple[CodedCells, Indices]]:
    """Return each of these columns whole, with each row's patient."""
    numbers = {name: Numbering() for name in (*names, patient)}
    pieces: dict[str, list[Indices]] = {name: [] for name in numbers}
    for chunk in file.chunks(list(numbers)):
        for name, numbering in numbers.items():
            pieces[name].append(numbering.of(chunk[name]))
    found = {n: CodedCells(own.texts, np.concatenate(pieces.pop(n))) for n, own in numbers.items()}
    people = Numbering().of(list(map(normalise, found[patient].distinct)))[found[patient].places]
    return {name: (column, people) for name, column in found.items()}
