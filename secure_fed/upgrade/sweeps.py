"""Recognise sweeps of format 1. Their files still open, but no run can be added to them."""

import json
from contextlib import suppress
from pathlib import Path

from secure_fed.errors import InputError


def refuse_to_extend(folder: Path) -> None:
    """Raise `InputError` if an earlier release made this sweep: its runs had other defaults."""
    stored_format = None
    with suppress(OSError, ValueError, LookupError, TypeError):  # the sweep reports any damage
        stored_format = json.loads((folder / "sweep.json").read_bytes())["format"]
    if stored_format == 1:
        raise InputError(
            f"{folder} holds a sweep of an earlier release, whose runs cannot be compared with "
            "today's; its results.csv and report.html stay as they are, so choose another --out"
        )
