"""Write the commented study file."""

import math
import os
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import jinja2
import tomlkit

from secure_fed.app.drafting.image_sets import path_columns
from secure_fed.app.drafting.images import survey_images
from secure_fed.app.drafting.outcomes import Choice
from secure_fed.app.drafting.survey import Survey
from secure_fed.app.drafting.tables import Tables, survey_tables
from secure_fed.data.read import kind_of
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError, Problems
from secure_fed.protocols.messages import COORDINATOR, MAX_SITES, MIN_SITES
from secure_fed.storage import refuse_to_replace, write_bytes
from secure_fed.study.defaults import defaults_for
from secure_fed.study.study import Study


def draft_study(
    sites: Sequence[Path],
    target: Path | None,
    label: str | Sequence[str] | None,
    out: Path,
    *,
    force: bool = False,
    encoding: str = "utf-8",
    patient: str | None = None,
    task: str | None = None,
    time: str | None = None,
) -> list[str]:
    """Returns the guesses that the user should know of."""
    choice = Choice.of(task, [label] if isinstance(label, str) else label or (), time)
    kind = _check_arguments(sites, target, out, force=force)
    if kind == "table" and _lists_images(sites[0], encoding):
        kind = "images"
    survey = (
        survey_tables(Tables(sites, target, choice, encoding), patient)
        if kind == "table"
        else survey_images(sites, target, choice, patient, encoding)
    )
    text = _render(survey, kind, sites, target, out.absolute().parent)
    Study(tomllib.loads(text))  # never leave a draft that would be refused
    write_bytes(out, text.encode())
    return survey.remarks


def _check_arguments(sites: Sequence[Path], target: Path | None, out: Path, *, force: bool) -> str:
    problems, kinds = Problems(), set()
    with problems.gather():
        refuse_to_replace(out, force=force)
    if len(sites) < MIN_SITES:
        problems.add(
            f"--site is given {len(sites)} times, and a sum of fewer than three sites would "
            f"expose each one; give at least {MIN_SITES}"
        )
    if len(sites) > MAX_SITES:
        problems.add(f"--site is given {len(sites)} times; give at most {MAX_SITES}")
    seen = set()
    for path in [*sites, *([target] if target else [])]:
        with problems.gather():
            kinds.add(kind_of(path))
        if path.resolve() in seen:
            problems.add(f"{path} is given twice; give each party its own file")
        seen.add(path.resolve())
    problems.raise_any()
    return "images" if "images" in kinds else "table"


def _lists_images(path: Path, encoding: str) -> bool:
    with suppress(InputError):  # the survey reports it, along with the other files' faults
        return bool(path_columns(TableFile(path, encoding)))
    return False


def site_names(paths: Sequence[Path]) -> list[str]:
    """After each file or, where files share a name, after its folder too."""
    paths = [Path(os.path.normpath(path.absolute())) for path in paths]
    stems = [path.stem.casefold() for path in paths]
    names: list[str] = []
    for path in paths:
        shared = stems.count(path.stem.casefold()) > 1
        wanted = f"{path.resolve().parent.name}-{path.stem}" if shared else path.stem
        wanted = unicodedata.normalize("NFC", wanted)  # a Mac's file names are not
        name = base = re.sub(r"[^\w .-]+", "_", wanted)[:56].strip(" .-") or "site"
        taken = {COORDINATOR, *(other.casefold() for other in names)}
        number = 1
        while name.casefold() in taken:
            number += 1
            name = f"{base}-{number}"
        names.append(name)
    return names


def _rounded_up(rows: int) -> int:
    """To two significant figures, and at least to tens."""
    unit: int = 10 ** max(1, len(str(rows)) - 2)
    return math.ceil(rows / unit) * unit


def _render(
    survey: Survey, kind: str, sites: Sequence[Path], target: Path | None, folder: Path
) -> str:
    def located(path: Path | None) -> str | None:
        if path is None:
            return None
        return str(path) if path.is_absolute() else os.path.relpath(path.absolute(), folder)

    names = site_names(sites)
    outline = {"data": {"kind": kind} | survey.task_keys, "sites": dict.fromkeys(names)}
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)  # noqa: S701
    environment.filters["toml"] = lambda value: tomlkit.item(value).as_string()
    environment.filters["key"] = lambda name: tomlkit.key(name).as_string()
    template = files(__package__).joinpath("study.toml.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        kind=kind,
        survey=survey,
        defaults=defaults_for(outline | ({"target": {}} if target else {})),
        sites=[
            {"name": name, "path": located(path), "rows": _rounded_up(rows)}
            for name, path, rows in zip(names, sites, survey.site_rows, strict=True)
        ],
        target=located(target),
        target_rows=_rounded_up(survey.target_rows),
        evaluation=located(survey.evaluation),
    )
