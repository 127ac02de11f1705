"""The coordinator's own data: the target's inputs for adapting, and labelled rows for scoring."""

from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from secure_fed.data.read import read
from secure_fed.data.rows import ArrayRows
from secure_fed.errors import InputError, Problems
from secure_fed.learning.analysis_rows import analysis_rows
from secure_fed.plan.plan import Plan
from secure_fed.runtime.readiness import check_start

ScoreSource = Literal["evaluation set", "target labels", "held-out rows", "none"]


@dataclass(frozen=True)
class CoordinatorData:
    target: NDArray[Any] | None
    scored: ArrayRows | None
    source: ScoreSource


def load_coordinator_data(plan: Plan, *, discreet: bool = False) -> CoordinatorData:
    problems, target, evaluation = Problems(discreet=discreet), None, None
    with problems.gather("target: "):
        target = _read_target(plan)
    if source := plan.evaluation.source:
        with problems.gather("evaluation: "):
            evaluation = analysis_rows(plan, read(source, plan.source, "required", "test"))
    with problems.gather():
        check_start(plan)
    problems.raise_any()
    x = None if target is None else target.x
    if evaluation is not None and len(evaluation):
        return CoordinatorData(x, evaluation, "evaluation set")
    if target is not None and len(labelled := target.labelled()):
        return CoordinatorData(x, labelled, "target labels")
    return CoordinatorData(x, None, "held-out rows" if plan.evaluation.holdout else "none")


def _read_target(plan: Plan) -> ArrayRows | None:
    path = plan.target.source if plan.target else None
    if path is None:
        if plan.declaration.needs_target:
            raise InputError(f"{plan.method} needs the target's data; set target.path")
        return None
    data = plan.source
    if data.where and {*data.where.columns} & {*data.label_columns}:
        data = data.only_where(None)  # the target's labels must not steer training
    rows = read(path, data, "optional")
    rows = analysis_rows(plan, rows) if plan.view else rows
    if 0 < plan.shared_target_rows < len(rows):
        raise InputError(f"{path} has {len(rows)} rows, more than target.rows; raise that key")
    return rows
