"""Counts of how a file's texts were read. They are shown to its owner, and hold no word."""

from collections.abc import Iterator
from dataclasses import dataclass

_MANY = 0.25  # of the rows


@dataclass(frozen=True)
class TextCounts:
    """Counts of the texts that were not read as they stand."""

    most_tokens: int = 0  # `data.max_tokens`, or 0 if no text was read
    cut: int = 0
    left_out: int = 0  # training rows with no text
    empty: int = 0  # other rows with no text, which are kept
    failed: int = 0  # texts on which the tokenizer failed, and which are read as having no token

    def __add__(self, other: "TextCounts") -> "TextCounts":
        return TextCounts(
            self.most_tokens or other.most_tokens,
            self.cut + other.cut,
            self.left_out + other.left_out,
            self.empty + other.empty,
            self.failed + other.failed,
        )

    def lines(self, rows: int) -> Iterator[tuple[str, bool]]:
        """Yield a line for each count that is not 0, and whether it needs attention."""
        if self.cut:
            line = (
                f"{self.cut:,} of {rows:,} texts have over {self.most_tokens} tokens "
                "(data.max_tokens), and were cut to their beginning and their end"
            )
            yield line, self.cut > _MANY * rows
        if self.left_out:
            line = f"{self.left_out:,} rows have no text, and are left out"
            yield line, self.left_out > _MANY * (rows + self.left_out)
        if self.empty:
            line = f"{self.empty:,} rows have no text, so a prediction for them means nothing"
            yield line, self.empty > _MANY * rows
        if self.failed:
            yield f"the tokenizer failed on {self.failed:,} texts, which are read as empty", True
