"""Notice that a party's data changed between one start of a run and the next."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from secure_fed.errors import InputError

if TYPE_CHECKING:
    from secure_fed.data.rows import ArrayRows

log = logging.getLogger("secure_fed")


class Fingerprint(Struct, frozen=True):
    """Digests of the rows, and of the number of rows in each class. They never leave a party."""

    rows: str
    classes: str

    @classmethod
    def of(cls, parts: Sequence["ArrayRows"]) -> "Fingerprint":
        """Return the fingerprint of all of a party's rows."""
        counts = Counter[int | str]()
        for labels in (part.written_labels() for part in parts):
            for text, count in zip(labels.distinct, labels.counts().tolist(), strict=True):
                counts[int(text) if text.lstrip("-").isdigit() else text] += count
        in_order = sorted(counts.items(), key=lambda item: (isinstance(item[0], str), item))
        texts = "".join(part.digest() for part in parts), repr(in_order)
        return cls(*(hashlib.sha256(text.encode()).hexdigest() for text in texts))

    def check(self, before: "Fingerprint | None", source: Path | str, *, from_code: bool) -> None:
        """Raise `InputError` if the data differs from what it was `before`.

        Rows that come `from_code` may be augmented at random, so they only cause a warning as long
        as the class counts are the same.
        """
        if before in (None, self):
            return
        if from_code and before and before.classes == self.classes:
            log.warning(
                "%s gives other rows than when this run began; unless it transforms them at "
                "random, stop the run and restore it",
                source,
            )
            return
        raise InputError(
            f"{source} has changed since this run began; restore it as it was, or start a new "
            "run with another --out"
        )
