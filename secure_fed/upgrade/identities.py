"""The files in an identity's folder, as format 1 wrote them."""

from typing import Any


def upgraded_run_record(stored: dict[str, Any]) -> dict[str, Any]:
    """An identity's record of a run that it joined. Format 1 kept no head of the ledger."""
    return {"head": ""} | stored if stored["format"] == 1 else stored


def budget_has_checksum(stored_format: int) -> bool:
    """A budget of format 1 has only caps and charges. Its next change adds the other tables."""
    return stored_format > 1
