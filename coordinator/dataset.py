"""The coordinator's own data: the target's inputs for adapting, and labelled rows for scoring."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from secure_fed.data.read import read
from secure_fed.data.rows import Rows
from secure_fed.errors import InputError, Problems
from secure_fed.schedule import shared_target_rows
from secure_fed.schema.settings import Settings

ScoreSource = Literal["evaluation set", "target labels", "held-out rows", "none"]


@dataclass(frozen=True)
class CoordinatorData:
    target: Tensor | None
    scored: Rows | None
    source: ScoreSource


def load_coordinator_data(settings: Settings, *, discreet: bool = False) -> CoordinatorData:
    problems, target, evaluation = Problems(discreet=discreet), None, None
    with problems.gather("target: "):
        target = _read_target(settings)
    if source := settings.evaluation.source:
        with problems.gather("evaluation: "):
            evaluation = read(source, settings.data, "required", "test")
    problems.raise_any()
    x = None if target is None else target.x
    if evaluation is not None:
        return CoordinatorData(x, evaluation, "evaluation set")
    if target is not None and len(labelled := target.labelled()):
        return CoordinatorData(x, labelled, "target labels")
    return CoordinatorData(x, None, "held-out rows" if settings.evaluation.holdout else "none")


def _read_target(settings: Settings) -> Rows | None:
    path = settings.target.source if settings.target else None
    if path is None:
        if settings.method in ("copa", "gala"):
            raise InputError(f"{settings.method} needs the target's data; set target.path")
        return None
    rows = read(path, settings.data, "optional")
    if 0 < shared_target_rows(settings) < len(rows):
        raise InputError(f"{path} has {len(rows)} rows, more than target.rows; raise that key")
    return rows
