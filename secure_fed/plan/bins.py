"""Choose bins that each hold enough patients, without anyone seeing a count.

The plan fixes a row of 2ⁿ *leaves*, such as 256 equal parts of a score. Halving that row again
and again gives a tree of *spans*. A span is *full* if it holds at least `privacy.min_cell`
patients from three sites or more.

1. The coordinator broadcasts spans (`descendants`, `as_array`). Each site counts its patients in
   them (`count_in`) and returns its `votes`, in a summand that `fullness_test` declares.
2. The sum says which spans are full. **An empty span and a small one get the same verdict**, so
   no verdict shows where one patient lies, and a whole tree can be tested in one sum. A tree that
   is too deep for one sum is continued from its `frontier`.
3. `partition` cuts a span in two wherever both halves are full. A half that is not full joins the
   nearest bin of the other half, which is refined as usual. So every bin contains a full span, and
   its exact count may be summed. Further verdicts only add cuts, so bins never overlap in part.

Disjoint sets of patients, such as two classes, can each have bins of their own. If a set and a
part of it are both counted, the part's bins must come from the spans that are full both for the
part and for the rest of the set.

Examples:
    >>> root, spans = Span(0, 8), descendants([Span(0, 8)], 3)
    >>> site = np.array([0, 4, 4, 4, 4, 5, 5, 5, 5])  # three sites have these leaves
    >>> counts = count_in(as_array(spans), site)
    >>> total = sum(votes(counts, 10, is_first=place == 0) for place in range(3))
    >>> full = {s for s, n in zip(spans, total) if n >= fullness_test("full", (14,), 10).least}
    >>> [(each.span, each.core) for each in partition(root, full)]
    [(Span(start=0, end=5), Span(start=4, end=5)), (Span(start=5, end=8), Span(start=5, end=6))]
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from secure_fed.plan.steps import Summand


class Span(NamedTuple):
    """The leaves from `start` up to, but not including, `end`."""

    start: int
    end: int

    @property
    def width(self) -> int:
        """The number of leaves."""
        return self.end - self.start

    @property
    def halves(self) -> tuple["Span", ...]:
        """The span's two children in the tree. A single leaf has none."""
        middle = (self.start + self.end) // 2
        return (Span(self.start, middle), Span(middle, self.end)) if self.width > 1 else ()


class Bin(NamedTuple):
    """A `span` whose exact count may be summed, and the narrowest full span in it, its `core`."""

    span: Span
    core: Span


def _voting(min_cell: int, *, of_three: bool) -> tuple[int, int, int]:
    """Return a site's votes for having any patient, its most for patients, and those needed."""
    if of_three and min_cell > 3:
        return min_cell - 3, min_cell - 2, 4 * min_cell - 9
    return 0, max(min_cell // 2, 1), min_cell | 1


def fullness_test(
    name: str, shape: tuple[int, ...], min_cell: int, *, of_three: bool = False
) -> Summand:
    """Declare the summand for `votes`. Its sum opens as 1 for each full cell, and else as 0."""
    return Summand(name, shape, kind="test", least=_voting(min_cell, of_three=of_three)[2] + 1)


def votes(
    patients: ArrayLike, min_cell: int, *, is_first: bool, of_three: bool = False
) -> NDArray[np.float64]:
    """Return what a site adds to a `fullness_test`, from its number of patients in each cell.

    The votes must reach `min_cell`, rounded up to an odd number, and a site casts just under half
    of that at most. So one verdict covers both the patients and the three sites. With a `min_cell`
    of 1, any patient fills a cell.

    Args:
        patients: The site's counts.
        min_cell: The study's `privacy.min_cell`.
        is_first: True at exactly one site, which must be in the sum. It adds 1 to every cell,
            because a total of 0 would pass the test.
        of_three: Only for a sum over exactly three sites. The votes are then weighted so that any
            `min_cell` patients from all three fill a cell. Bins get finer where the sites are
            unequal, and the test takes three times the bytes.
    """
    bonus, most, _ = _voting(min_cell, of_three=of_three)
    cast = np.minimum(patients, most) + bonus * np.greater(patients, 0)
    return np.asarray(cast + is_first, np.float64)


def descendants(spans: Iterable[Span], levels: int) -> list[Span]:
    """Return the spans up to this many levels below these: at most 2^(levels + 1) - 2 for each."""
    found, level = list[Span](), list(spans)
    for _ in range(levels):
        level = [half for span in level for half in span.halves]
        found += level
    return found


def frontier(full: Iterable[Span], tested: Collection[Span]) -> list[Span]:
    """Return, in order, the full spans whose halves have not been tested."""
    return sorted(span for span in full if span.halves and span.halves[0] not in tested)


def partition(root: Span, full: Collection[Span]) -> list[Bin]:
    """Return the bins that cover `root`, in order. The caller sees to it that `root` is full."""

    def cut(span: Span, core: Span) -> list[Bin]:
        while len(halves := [half for half in core.halves if half in full]) == 1:
            core = halves[0]
        if not halves:
            return [Bin(span, core)]
        left, right = halves
        return cut(Span(span.start, left.end), left) + cut(Span(right.start, span.end), right)

    return cut(root, root)


def as_array(spans: Sequence[Span], size: int | None = None) -> NDArray[np.float64]:
    """Return spans as the rows of a broadcast, followed by empty spans up to `size` rows."""
    rows = np.zeros((len(spans) if size is None else size, 2))
    rows[: len(spans)] = np.reshape(spans, (-1, 2))
    return rows


def spans_of(array: NDArray[np.float64]) -> list[Span]:
    """Return the spans that `as_array` was given."""
    return [Span(int(start), int(end)) for start, end in array.tolist() if start < end]


def count_in(
    spans: NDArray[np.float64], leaves: ArrayLike, patients: ArrayLike | None = None
) -> NDArray[np.int64]:
    """Count a site's rows in each span of a broadcast or, given each row's patient, its patients.

    Args:
        spans: An array whose last axis holds a start and an end.
        leaves: The leaf of each row.
        patients: The patient of each row, if a patient may have several.
    """
    order = np.argsort(leaves)
    places = np.asarray(leaves)[order].searchsorted(spans)
    if patients is None:
        return np.asarray(places[..., 1] - places[..., 0], np.int64)
    owners = np.asarray(patients)[order]
    counts = [len(np.unique(owners[start:end])) for start, end in places.reshape(-1, 2)]
    return np.array(counts, np.int64).reshape(spans.shape[:-1])
