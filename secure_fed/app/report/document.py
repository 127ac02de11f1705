"""Plain words under headings, which a page and a terminal show alike."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from secure_fed.app.review.findings import printable

_WIDTH = 100
_WIDEST_CELL = 40


@dataclass(frozen=True)
class Bullets:
    """A list."""

    lines: Sequence[str]


@dataclass(frozen=True)
class Table:
    """The column `code`, if any, holds digests or fingerprints."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    code: int | None = None


@dataclass(frozen=True)
class Part:
    """A heading, and its paragraphs, lists and tables. `templates/parts.html` shows it."""

    title: str
    blocks: Sequence[str | Bullets | Table]


def sentence(words: str) -> str:
    """With a capital letter. Unlike `str.capitalize`, it leaves the other letters alone."""
    return words[:1].upper() + words[1:]


def counted(number: int, thing: str) -> str:
    """Such as `1 round` or `1,200 rows`."""
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def as_lines(parts: Sequence[Part]) -> list[str]:
    """For a terminal. No text of a study can begin a line as a heading does, or erase one."""
    lines = []
    for part in parts:
        lines += ["", part.title]
        for block in part.blocks:
            if isinstance(block, Table):
                lines += _aligned(block)
            elif isinstance(block, Bullets):
                lines += [line for text in block.lines for line in _wrapped(text, "  - ")]
            else:
                lines += _wrapped(block, "  ")
    return lines[1:]


def _wrapped(text: str, first: str) -> list[str]:
    return textwrap.wrap(
        printable(text), _WIDTH, initial_indent=first, subsequent_indent=" " * len(first)
    )


def _aligned(table: Table) -> Iterator[str]:
    rows = [[printable(cell) for cell in row] for row in (table.columns, *table.rows)]
    widths = [min(_WIDEST_CELL, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        yield f"    {'  '.join(map(str.ljust, row, widths))}".rstrip()
