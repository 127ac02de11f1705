"""Draft a study of `statistics`, `glm` or `cox`, and take ranges from an earlier one."""

from pathlib import Path

from pydantic import ValidationError

from secure_fed.analyses.inference.study import spelt
from secure_fed.analyses.statistics.ranges import FILE
from secure_fed.analyses.statistics.variables import MAX_GROUPS
from secure_fed.app.drafting.outcomes import outcome_values
from secure_fed.app.drafting.scales import without_scale
from secure_fed.app.drafting.survey import Survey
from secure_fed.app.drafting.tables import Tables, survey_tables
from secure_fed.data import cells
from secure_fed.errors import InputError
from secure_fed.plan.declaration import Declaration
from secure_fed.study.keys.data_keys import Column
from secure_fed.study.keys.draft import lookup
from secure_fed.study.keys.spelling import listing
from secure_fed.study.toml_file import read_toml

_MOST_CLASSES = {"glm": 2, "statistics": MAX_GROUPS}


def survey_for_inference(
    tables: Tables, patient: str | None, method: Declaration, *, may_guess_task: bool
) -> Survey:
    """A label with more numbers than the method takes classes is a measurement."""
    values, _ = outcome_values(tables.outcomes[0], len(tables.sites), is_amount=False)
    numbers, remarks = set(map(cells.exact, values)), []
    is_measured = None not in numbers and len(numbers) > _MOST_CLASSES.get(
        method.name, len(numbers)
    )
    if (
        may_guess_task
        and tables.task == "classification"
        and is_measured
        and not tables.choice.event
    ):
        tables.task = "regression"
        remarks.append(f"{tables.label!r} has {len(numbers)} numbers, so the task is regression")
    survey = survey_tables(tables, patient)
    survey.task_keys.pop("prevalence", None)  # only a network starts from it
    survey.columns = {name: without_scale(column) for name, column in survey.columns.items()}
    for name in survey.flags if method.name == "statistics" else ():  # so that they are counted
        survey.columns[name] = Column(categories=["0", "1"], missing=survey.columns[name].missing)
    survey.remarks += remarks
    return survey


def take_ranges(survey: Survey, run: Path) -> None:
    """Put the ranges of a run of `statistics` in place of those that were read from the rows."""
    path = run / FILE if run.is_dir() else run
    if not path.is_file():
        raise InputError(f"{path} does not exist; give --ranges the folder of a run of statistics")
    try:
        listed = lookup(read_toml(path, "study"), "data", "columns")
        known = {name: Column.model_validate(keys) for name, keys in listed.items()}
    except (AttributeError, ValidationError):
        raise InputError(f"{path} has no sound [data.columns]; give a run's {FILE}") from None
    lacking = []
    for name, column in survey.columns.items():
        key, other = "range" if column.range else "dates", known.get(spelt(name, known) or "")
        if getattr(column, key) and getattr(other, key, None):
            summed = {key: getattr(other, key)}
            survey.columns[name] = without_scale(column).model_copy(update=summed)
        elif getattr(column, key):
            lacking.append(name)
    survey.has_summed_ranges = not lacking
    if lacking:
        survey.remarks.append(f"{path.name} has no range for {listing(lacking)}, so it is read")
