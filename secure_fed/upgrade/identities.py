"""Read the budget and the records of runs that an earlier release kept in an identity's folder."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from secure_fed.errors import InputError
from secure_fed.storage import read_json


def earlier_budget(version: int, rows: Callable[[str], list[tuple[Any, ...]]]) -> dict[str, Any]:
    """Return the runs and checksums of a budget of format 1 or 2, whose tables `rows` reads.

    Format 1 has neither. The budget's next change writes it in today's format. Raises `ValueError`
    if it is damaged.
    """
    caps, charges = {name: cap for name, *cap in rows("caps")}, rows("charges")
    runs, stored, previous = {}, None, ""
    if version > 1:
        runs = {row[0]: row[1] for row in rows("runs")}
        ((stored, previous),) = rows("checksums")
    checksum = hashlib.sha256(msgspec.msgpack.encode((caps, charges, runs, previous))).hexdigest()
    if stored not in (None, checksum):
        raise ValueError("it does not match its checksum")
    joined = {run: {"approval": approval} for run, approval in runs.items()}
    return {"runs": joined, "checksum": checksum, "previous": previous}


def approvals_on_record(home: Path) -> dict[Path, str]:
    """Return the approval that each `runs/RUN.json` names. The budget must have charged for it."""
    approvals = {}
    for path in sorted((home / "runs").glob("[!.]*.json")):
        try:
            approvals[path] = read_json(path, 2)["approval"]
        except (InputError, KeyError):
            raise InputError(f"{path} is damaged; restore it from a backup, or delete it") from None
    return approvals
