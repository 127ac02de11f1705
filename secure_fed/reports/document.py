"""The one model of a document, which a page and a terminal show alike.

A document is a list of blocks. They are the public records with which a method publishes its
results (`plan/results.py`), and a few more that only secure-fed's own pages need. A plain string
is a paragraph. `templates/document.html` renders a document as HTML, and `as_lines` as text.
"""

import textwrap
from collections.abc import Iterator, Sequence

from msgspec import Struct

from secure_fed.plan.results import Listing, Section, Table
from secure_fed.text import printable

_WIDTH = 100
_WIDEST_CELL = 40


class Bullets(Struct, frozen=True):
    """A bulleted list."""

    lines: Sequence[str]


class Picture(Struct, frozen=True):
    """A plot that has been drawn. `source` is a data URL, and `title` says what it shows."""

    source: str
    title: str
    caption: str


class PagePart(Struct, frozen=True):
    """The part of a page that is about one of several analyses. `name` is that of its folder."""

    name: str
    title: str
    figures: Sequence[tuple[str, str]]
    problems: Sequence[str]
    blocks: Sequence["Block"]


class Monospace(str):
    """A cell of a table that holds a digest or a fingerprint."""


Block = str | Section | Bullets | Table | Listing | Picture | PagePart


def as_lines(document: Sequence[Block]) -> list[str]:
    """Return a document's headings, paragraphs, lists and tables as lines for a terminal.

    Only headings are not indented, so no text from a study can pose as one, or erase one.
    """
    lines = []
    for block in document:
        match block:
            case Section(title, paragraphs):
                lines += ["", title, *(ln for text in paragraphs for ln in _wrapped(text, "  "))]
            case Bullets(items):
                lines += [line for text in items for line in _wrapped(text, "  - ")]
            case Table():
                lines += _aligned(block)
            case str():
                lines += _wrapped(block, "  ")
    return lines[1:]


def _wrapped(text: str, first: str) -> list[str]:
    return textwrap.wrap(
        printable(text), _WIDTH, initial_indent=first, subsequent_indent=" " * len(first)
    )


def _aligned(table: Table) -> Iterator[str]:
    rows = [[printable(str(cell)) for cell in row] for row in (table.columns, *table.rows)]
    widths = [min(_WIDEST_CELL, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        yield f"    {'  '.join(map(str.ljust, row, widths))}".rstrip()
