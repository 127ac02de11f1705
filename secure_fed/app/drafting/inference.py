"""Draft a study of `statistics`, `glm` or `cox`, and take ranges from an earlier one."""

from dataclasses import replace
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
from secure_fed.study.keys.data_keys import Column
from secure_fed.study.keys.draft import lookup
from secure_fed.study.keys.spelling import listing
from secure_fed.study.toml_file import read_toml
from secure_fed.tasks import DEFAULT_TASK

_MOST_CLASSES = {"glm": 2, "statistics": MAX_GROUPS}


def survey_for_inference(tables: Tables, *, may_guess_task: bool) -> Survey:
    """Survey tables for an analysis. A label with too many numbers for classes is an amount."""
    values, _ = outcome_values(tables.outcomes[0], len(tables.sites), is_amount=False)
    choice, numbers, remarks = tables.choice, set(map(cells.exact, values)), []
    most = _MOST_CLASSES.get(choice.method or "", len(numbers))
    is_amount = None not in numbers and len(numbers) > most
    if may_guess_task and is_amount and choice.task == DEFAULT_TASK and not choice.event:
        tables.choice = replace(choice, task="regression")
        remarks.append(f"{tables.label!r} has {len(numbers)} numbers, so the task is regression")
    survey = survey_tables(tables)
    survey.task_keys.pop("prevalence", None)  # only a network's head is initialised from it
    survey.columns = {name: without_scale(column) for name, column in survey.columns.items()}
    for name in survey.flags if choice.method == "statistics" else ():  # so that they are counted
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
        raise InputError(f"{path} has no valid [data.columns]; give a run's {FILE}") from None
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
