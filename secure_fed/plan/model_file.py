"""Find a model's file, and read or compose the notes in its header. No torch is needed."""

import os
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from secure_fed.errors import InputError
from secure_fed.plan.formula import Formula
from secure_fed.plan.plan import Plan
from secure_fed.plan.registry import BUILT_IN
from secure_fed.plan.view import nameable_columns
from secure_fed.storage import CHECKPOINT_FILE, MODEL_FILE, open_tensors
from secure_fed.study.keys.spelling import listing
from secure_fed.upgrade.models import checkpoint_notes, stopped_checkpoint, upgraded_notes

FORMAT = 2


def model_file(run: str | os.PathLike[str]) -> Path:
    """Return the path of the model in a run's folder, or the given file. It may not exist."""
    if not (given := Path(run)).is_dir():
        return given
    path = given / MODEL_FILE
    return path if path.exists() else stopped_checkpoint(given) or path


def fitted_analyses(run: Path) -> list[str]:
    """Return the names of those of a run's `[[analyses]]` that left a model."""
    return sorted(path.parent.name for path in run.glob(f"*/{MODEL_FILE}"))


def analysis_folder(run: Path, name: str) -> Path:
    """Return the folder of one of a run's `[[analyses]]`. Raise `InputError` if it has no model."""
    folder = run.parent if run.is_file() else run
    if name not in (fitted := fitted_analyses(folder)):
        fix = f"give one of {listing(fitted)}" if fitted else "leave out --analysis"
        raise InputError(f"{run} has no model of an analysis {name!r:.60}; {fix}")
    return folder / name


def notes_of(path: Path) -> dict[str, Any]:
    """Return the notes that `model_notes` composed for this file."""
    try:
        if path.name == CHECKPOINT_FILE:
            return checkpoint_notes(path)
        with open_tensors(path, FORMAT, "np") as (_, notes):
            return upgraded_notes(notes)
    except (LookupError, TypeError, AttributeError):
        raise InputError(f"{path} does not hold a whole model; give a run's {MODEL_FILE}") from None


def model_notes(plan: Plan, *, is_adapted: bool = False) -> dict[str, Any]:
    """Return the notes for a model's file, which describe its inputs, network and plan.

    `is_adapted` marks the model that was adapted after the last sum, which no site gets.
    """
    adapted = "private" if plan.private_target else "seen"
    agreed, target = plan.agreed, adapted if is_adapted else _exposure(plan)
    notes = {"format": FORMAT, "data": agreed["data"], "plan": agreed, "target": target}
    if formula := plan.formula:  # a file to predict for needs only the columns that it reads
        notes["data"] = _inputs(plan, formula)
        return notes | {"formula": replace(formula, weights=None).as_stored()}
    return notes | ({"model": agreed["model"]} if "model" in agreed else {})


def _inputs(plan: Plan, formula: Formula) -> dict[str, Any]:
    """Return a regression's `[data]`: its own outcome, and the study's columns that it needs."""
    known = nameable_columns(plan.source)
    data = plan.data.model_copy(update={"columns": {name: known[name] for name in formula.inputs}})
    keys = data.model_dump(mode="json", exclude_none=True)
    return {k: v for k, v in keys.items() if k not in ("encoding", "image_size", "channels")}


def _exposure(plan: Plan) -> Literal["seen", "unseen"]:
    """Return whether the sites' model, or one that it started from, learnt from a target."""
    may_read = plan.declaration.needs_target or plan.method not in BUILT_IN
    has_read = may_read and plan.target is not None and not plan.private_target
    return "seen" if has_read or (plan.model.start and plan.model.start.saw_target) else "unseen"
