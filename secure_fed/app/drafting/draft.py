"""Draft a study: check the options, survey the files, and write the commented study file."""

import math
import os
import re
import textwrap
import tomllib
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path

import jinja2
import tomlkit

from secure_fed.app.drafting.array_kinds import kind_of_arrays
from secure_fed.app.drafting.choice import Choice, implied_task
from secure_fed.app.drafting.disclosure import MIN_CELL, CellRule
from secure_fed.app.drafting.image_sets import path_columns
from secure_fed.app.drafting.images import survey_images
from secure_fed.app.drafting.inference import survey_for_inference, take_ranges
from secure_fed.app.drafting.layouts import given_layout
from secure_fed.app.drafting.masks import survey_masks
from secure_fed.app.drafting.recipe import DraftedRecipe, recipe_for
from secure_fed.app.drafting.signals import survey_signals
from secure_fed.app.drafting.survey import Survey
from secure_fed.app.drafting.tables import Tables, survey_tables
from secure_fed.app.drafting.texts import settle_text, survey_texts
from secure_fed.data.mask_folder import has_masks
from secure_fed.data.memory_file import MemoryFile
from secure_fed.data.read import kind_of
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError, Problems
from secure_fed.plan.analysis import Analysis
from secure_fed.plan.registry import find_method
from secure_fed.protocols.messages import COORDINATOR, MAX_SITES, MIN_SITES
from secure_fed.storage import refuse_to_replace, write_bytes
from secure_fed.study.defaults import defaults_for, method_name
from secure_fed.study.in_memory import rounded_up
from secure_fed.study.keys.draft import Document, Draft
from secure_fed.study.study import Study
from secure_fed.tasks import TASKS
from secure_fed.tasks.segmentation import Segmentation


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
    epsilon: float | None = None,
    private_target: bool = False,
    method: str | None = None,
    ranges: Path | None = None,
    min_cell: int = MIN_CELL,
    window: tuple[float, float] | None = None,
    event: str | Sequence[str] = (),
    censored: Sequence[str] = (),
    leave_out: Sequence[str] = (),
    separator: str | None = None,
    header_line: int | None = None,
    decimal: str | None = None,
    kind: str | None = None,
    channels: int | None = None,
    scaling: str | None = None,
    names: Sequence[str] | None = None,
    text: str | None = None,
    encoder: str | None = None,
) -> list[str]:
    """Survey the data files, and write a commented study for them to `out`.

    The arguments are the options of `secure-fed init`. A private target's file is not opened.
    `names` are the sites' names, which by default come from their files.

    Returns:
        Remarks on the guesses that were made, for the user to check.

    Raises:
        InputError: If an option or a file is at fault, or if `out` exists and `force` is false.
    """
    if epsilon is not None and not 0 < epsilon < math.inf:
        raise InputError(f"--epsilon is {epsilon:g}; give a number above 0, or leave it out")
    if not 1 <= min_cell <= 10**6:
        raise InputError(f"--min-cell is {min_cell}; give a number of patients from 1 to a million")
    if private_target and target is None:
        raise InputError("--private-target is given, but no target is; add --target, or remove it")
    chosen = find_method(method) if method else None
    task = task or (min(chosen.tasks) if chosen and len(chosen.tasks) == 1 and not time else None)
    if task is None and sites and all(map(has_masks, sites)):
        task = Segmentation.name
    labels = [label] if isinstance(label, str) else label or ()
    choice = Choice(
        task=task or implied_task(labels, time),
        labels=labels,
        time=time,
        event=[event] if isinstance(event, str) else event,
        censored=censored,
        patient=patient,
        left_out=leave_out,
        encoding=encoding,
        layout=given_layout(separator, header_line, decimal),
        method=method,
        is_analysis=isinstance(chosen, Analysis),
        min_cell=min_cell,
        window=window,
        channels=channels,
        scaling=scaling,
        text=text,
    )
    given_kind, kind = kind, _check_arguments(sites, target, out, force=force)
    if TASKS[choice.task].has_masks:
        kind = "images"
    elif kind == "images" or given_kind:
        kind = kind_of_arrays(sites[0], given_kind)
    if (channels or scaling) and kind != "signals":
        raise InputError(
            "--channels and --scaling are for signals; add --kind signals, or drop them"
        )
    kind, choice, on_text = settle_text(kind, sites[0], choice, encoder)
    if kind == "table" and _lists_images(sites[0], encoding):
        kind = "images"
    if choice.is_analysis and kind != "table":
        raise InputError(f"{method} works on tables, and the sites have {kind}; use another method")
    if window and kind == "table":
        raise InputError("--window is for images, and the sites have tables; leave it out")
    seen, files = None if private_target else target, list[TableFile]()
    is_tried = bool(chosen and chosen.name in ("glm", "cox") and not epsilon and min_cell > 1)
    if TASKS[choice.task].has_masks:
        survey = survey_masks(sites, seen, choice)
    elif kind in ("signals", "tensors"):
        survey = survey_signals(sites, seen, choice, kind)
    elif kind == "text":
        survey = survey_texts(sites, seen, choice, encoder)
    elif kind != "table":
        survey = survey_images(sites, seen, choice)
    elif choice.is_analysis:
        tables = Tables(sites, seen, choice, keeps_cells=is_tried)
        survey, files = survey_for_inference(tables, may_guess_task=task is None), tables.sites
    else:
        survey = survey_tables(Tables(sites, seen, choice))
    survey.remarks[:0] = on_text
    if ranges:
        take_ranges(survey, ranges)
    outline = _outline(survey, kind, names or site_names(sites))
    outline |= {"target": {"private": not seen}} if target else {}
    recipe = recipe_for(Draft(outline), survey, epsilon, choice)
    outline |= {"privacy": {"epsilon": epsilon and float(epsilon)}} | recipe.keys
    if chosen:
        outline["method"] = chosen.name
    survey.min_cell = min_cell
    render = partial(_render, survey, outline, recipe, sites, target, out.absolute().parent)
    is_example = CellRule.for_study(min_cell, sum(survey.site_rows)) != CellRule(min_cell)
    if is_tried and not is_example:
        from secure_fed.app.drafting.foresight import mend_regression  # it is slow to import

        named = dict(zip(outline["sites"], files, strict=True))
        mend_regression(survey, lambda: Study(tomllib.loads(render())).compiled.plan, named)
    rendered = render()
    Study(tomllib.loads(rendered))  # never leave a draft that would be refused
    write_bytes(out, rendered.encode())
    return [*survey.remarks, *survey.private_remarks, *recipe.remarks]


def _check_arguments(sites: Sequence[Path], target: Path | None, out: Path, *, force: bool) -> str:
    """Check the paths, and return their kind of data: `table` or `images`."""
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
    """Return a distinct name for each site, from its file's name and, if needed, its folder's."""
    paths = [Path(os.path.normpath(path.absolute())) for path in paths]
    stems = [path.stem.casefold() for path in paths]
    names: list[str] = []
    for path in paths:
        shared = stems.count(path.stem.casefold()) > 1
        wanted = f"{path.resolve().parent.name}-{path.stem}" if shared else path.stem
        wanted = unicodedata.normalize("NFC", wanted)  # macOS gives file names decomposed
        name = base = re.sub(r"[^\w .-]+", "_", wanted)[:56].strip(" .-") or "site"
        taken = {COORDINATOR, *(other.casefold() for other in names)}
        number = 1
        while name.casefold() in taken:
            number += 1
            name = f"{base}-{number}"
        names.append(name)
    return names


def _outline(survey: Survey, kind: str, names: Sequence[str]) -> Document:
    """Return the study's keys on which the defaults and the recipe depend."""
    data: Document = {"kind": kind, "classes": survey.classes, "patient": survey.patient}
    data["shape"] = survey.shape
    data["image_size"] = survey.image_size or None
    data["columns"] = {name: column.model_dump() for name, column in survey.columns.items()}
    declared = ({"rows": rounded_up(rows)} for rows in survey.site_rows)
    return {
        "data": data | survey.task_keys,
        "sites": dict(zip(names, declared, strict=True)),
    }


def _inline(keys: Document) -> str:
    """Return the keys as an inline TOML table."""
    pairs = (
        f"{tomlkit.key(k).as_string()} = {tomlkit.item(v).as_string()}" for k, v in keys.items()
    )
    return f"{{ {', '.join(pairs)} }}"


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, loader=loader)  # noqa: S701
    environment.filters["toml"] = lambda value: tomlkit.item(value).as_string()
    environment.filters["inline"] = _inline
    environment.filters["key"] = lambda name: tomlkit.key(name).as_string()
    environment.filters["comment"] = lambda text: textwrap.indent(textwrap.fill(text, 98), "# ")
    return environment.get_template("study.toml.jinja")


def _render(
    survey: Survey,
    outline: Document,
    recipe: DraftedRecipe,
    sites: Sequence[Path],
    target: Path | None,
    folder: Path,
) -> str:
    def located(path: Path | None) -> str | None:
        if path is None:
            return None
        if isinstance(path, MemoryFile):
            return ""
        return str(path) if path.is_absolute() else os.path.relpath(path.absolute(), folder)

    layouts = [layout.model_dump(exclude_none=True) for layout in survey.layouts]
    return _template().render(
        kind=outline["data"]["kind"],
        recipe=recipe,
        method=find_method(method_name(outline)),
        epsilon=Draft(outline)["privacy.epsilon"],
        private_target=Draft(outline)["target.private"],
        survey=survey,
        defaults=defaults_for(outline),
        sites=[
            {"name": name, "path": located(path), "layout": layout} | site
            for (name, site), path, layout in zip_longest(outline["sites"].items(), sites, layouts)
        ],
        target=located(target),
        target_rows=rounded_up(survey.target_rows),
        encoder_folder=located(survey.encoder.folder if survey.encoder else None),
        evaluation=located(survey.evaluation),
    )
