"""The results of an analysis, as they travel to the sites in the notes of the final model.

The sites sign that file, so each of them holds the same tables as the coordinator.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from secure_fed.plan.results import Chapter, Listing, Result, Table
from secure_fed.study.keys.analyses import is_analysis_name

KEY = "published"

# A site writes these files, so the coordinator must not be able to name one of the site's own.
_FILE = re.compile(r"\w[\w.-]{0,60}\.csv|columns\.toml", re.ASCII)


class Published(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A run's results, or the reasons why it has none."""

    results: Sequence[Result] = ()
    problems: Sequence[str] = ()

    @classmethod
    def in_notes(cls, notes: Mapping[str, Any]) -> "Published":
        """Read the results in a model's notes, leaving out any with a file name that is unsafe.

        Raises `msgspec.ValidationError` if the notes hold anything else under `KEY`.
        """
        found = msgspec.convert(notes.get(KEY, {}), cls)
        return cls([part for part in found.results if _may_be_written(part)], found.problems)


def _may_be_written(part: Result) -> bool:
    if isinstance(part, Chapter):
        return is_analysis_name(part.name) and all(map(_may_be_written, part.results))
    return not (isinstance(part, Table | Listing) and part.file) or bool(_FILE.fullmatch(part.file))
