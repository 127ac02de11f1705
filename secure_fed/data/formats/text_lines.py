"""Take a text's lines one at a time, or many at once without making a string of each."""

import io
from collections import deque
from collections.abc import Iterator


def lines_in(piece: str) -> list[str]:
    """Split a text as a file does: after each line feed, carriage return, or pair of the two."""
    return io.StringIO(piece, newline="").readlines()


class TextLines:
    """The lines of a text that comes in pieces, each of which ends with the end of a line.

    Attributes:
        taken: The number of lines that have been iterated over or skipped.
    """

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._ahead, self.taken = pieces, deque[str](), 0
        self._split = deque[str]()  # single lines, which come before the pieces that are ahead
        self._seen = 0, 0  # the pieces and the lines that `peek` last returned

    def __iter__(self) -> Iterator[str]:
        while self._split or self._ahead or self._read():
            if not self._split:
                self._split.extend(lines_in(self._ahead.popleft()))
            self.taken += 1
            yield self._split.popleft()

    def _read(self) -> bool:
        if piece := next(self._pieces, ""):
            self._ahead.append(piece)
        return bool(piece)

    def peek(self, most: int, longest: int) -> tuple[str, int]:
        """Return the next lines as one text, and their number, but do not take them.

        They are fewer than `most` only if the text ends, or if they reach `longest` characters.
        """
        found, count, length = list[str](), 0, 0
        while self._split:
            self._ahead.appendleft(self._split.pop())
        while count < most and length < longest and (self._ahead or self._read()):
            piece = self._ahead.popleft()
            if count + (lines := _count_lines(piece)) > most:
                self._ahead.extendleft(reversed(lines_in(piece)))
            else:
                found.append(piece)
                count, length = count + lines, length + len(piece)
        self._ahead.extendleft(reversed(found))
        self._seen = len(found), count
        return "".join(found), count

    def skip(self) -> None:
        """Take the lines that `peek` has just returned."""
        for _ in range(self._seen[0]):
            self._ahead.popleft()
        self.taken += self._seen[1]


def _count_lines(piece: str) -> int:
    returns = piece.count("\r") - piece.count("\r\n") if "\r" in piece else 0
    return piece.count("\n") + returns + (not piece.endswith(("\n", "\r")))
