"""The checkpoints and site states of runs that an earlier release began.

They open for `status` and `audit`. Such a run does not resume: its digest does not fix what today's
code would send, and the history of the oldest ones cannot be proven.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from secure_fed.errors import InputError
from secure_fed.storage import read_notes
from secure_fed.upgrade.studies import PHASES

_Progress = TypeVar("_Progress")

LAST_CHECKPOINT_FORMAT = 2  # the newest that holds no plan


def is_earlier(agreed: Mapping[str, Any]) -> bool:
    """Return whether an earlier release made this plan. The digest covers the answer."""
    return bool(agreed.get("format") == 1)


def refuse_to_continue(agreed: Mapping[str, Any], folder: Path) -> None:
    """Raise `InputError` if an earlier release began the run with this plan."""
    if is_earlier(agreed):
        raise InputError(
            f"{folder} holds a run of an earlier release, which cannot go on; start a new run with "
            "another --out. `status` and `audit` still read this one, and its last model serves "
            "`predict` and model.start_from"
        )


def upgraded_checkpoint(notes: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the notes of formats 1 and 2, which called a phase a leg and had no `scores`."""
    if notes["format"] <= LAST_CHECKPOINT_FORMAT:
        for dropout in (each for step in notes["steps"] for each in step["dropouts"]):
            dropout["phase"] = PHASES[dropout.pop("leg")]
        for record in notes["rounds"]:
            scores = {name: record[name] for name in ("accuracy", "auc")}
            record.setdefault("scores", {k: v for k, v in scores.items() if v is not None})
    return notes


def earlier_site_state(folder: Path, kind: type[_Progress]) -> _Progress | None:
    """Read a site's progress from `state.safetensors`, where formats 1 and 2 kept it."""

    def upgraded(notes: dict[str, Any]) -> dict[str, Any]:
        # A state that was carried over from format 1 has a placeholder for its draft's broadcast.
        return notes | {"draft_broadcast": None} if notes.get("inherits") else notes

    path = folder / "state.safetensors"
    return read_notes(path, 2, kind, upgraded) if path.exists() else None
