"""Survey tables of texts. Only the texts' lengths are kept, so no word can reach the study."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

from secure_fed.app.drafting.choice import Choice
from secure_fed.app.drafting.encoders import describe_encoder
from secure_fed.app.drafting.layouts import describe, settle_layouts
from secure_fed.app.drafting.survey import Survey
from secure_fed.app.drafting.tables import Tables, survey_rows
from secure_fed.data import headings
from secure_fed.data.table_file import TableFile
from secure_fed.data.texts import check_cells, is_empty, no_text_in
from secure_fed.errors import InputError, Problems
from secure_fed.study.keys.spelling import listing, normalise

_CELLS_TRIED = 200
_FEWEST_WORDS = 5  # in the median cell of a column of free text
_MOSTLY_DISTINCT = 0.8


def settle_text(
    kind: str, site: Path, choice: Choice, encoder: str | None
) -> tuple[str, Choice, list[str]]:
    """Decide whether the study is of text. Return its kind, the options, and remarks on a guess.

    Without `--text`, it is if the first site has one column of free text and no other input.
    """
    if choice.text is not None and (kind != "table" or not choice.text.strip()):
        raise InputError(f"--text names a column, and {site} has no such column; give tables")
    remarks = []
    if choice.text is None and kind == "table" and not choice.is_analysis:
        found, has_no_other = _free_text_columns(site, choice)
        if len(found) == 1 and has_no_other:
            choice = replace(choice, text=found[0])
            remarks.append(f"{found[0]!r} holds free text, so the study is of that, as with --text")
        elif found:
            remarks.append(f"to learn from the free text in {listing(found)} instead, give --text")
    if encoder and choice.text is None:
        raise InputError("--encoder is for text; give --text COLUMN, or leave it out")
    if choice.window and choice.text:
        raise InputError("--window is for images, and the sites have text; leave it out")
    return "text" if choice.text else kind, choice, remarks


def _free_text_columns(path: Path, choice: Choice) -> tuple[list[str], bool]:
    """Return a table's columns of free text, and whether a model could use no other column."""
    with suppress(InputError):  # the survey reports it, along with the other files' faults
        names = _inputs_in(file := TableFile(path, choice.reading), choice)
        if not names:
            return [], False
        chunk = next(file.chunks(names))
        found = [name for name in names if _is_free_text(chunk[name][:_CELLS_TRIED])]
        return found, len(names) - len(found) <= (not choice.labels)
    return [], False


def _is_free_text(cells: Sequence[str]) -> bool:
    texts = [text for text in cells if not is_empty(text)]
    are_distinct = len(set(texts)) > _MOSTLY_DISTINCT * len(texts)
    return are_distinct and median(len(text.split()) for text in texts) >= _FEWEST_WORDS


def _inputs_in(file: TableFile, choice: Choice) -> list[str]:
    """Return the columns that no option names, and that are not named like an identifier."""
    named = [*choice.labels, *choice.left_out, choice.time, choice.patient, choice.text]
    taken = {headings.ROW_NAME, "", *(normalise(name) for name in named if name)}
    names = [name for name in file.header if normalise(name) not in taken]
    return [n for n in names if not (headings.names_identifier(n) or file.repeats(n))]


def survey_texts(
    sites: Sequence[Path], target: Path | None, choice: Choice, encoder: str | None
) -> Survey:
    """Find the outcome, the patients and the layouts of a study of the column `choice.text`."""
    column = str(choice.text)
    others = [*choice.labels, *choice.left_out, choice.time or "", choice.patient or ""]
    if normalise(column) in map(normalise, others):
        raise InputError(f"--text names {column!r:.60}, and so does another option; keep it apart")
    problems, files, remarks = Problems(), list[TableFile](), list[str]()
    for path in [*sites, *([target] if target else [])]:
        with problems.gather():
            files.append(TableFile(path, choice.reading))
            remarks += _of_empty_texts(files[-1], column, is_site=path is not target)
    problems.raise_any()
    if not choice.labels and len(unnamed := _inputs_in(files[0], choice)) == 1:
        choice = replace(choice, labels=unnamed)
    tables = Tables(sites, target, choice)
    column = tables.spelling(column, "--text")
    if column in tables.labels:
        raise InputError(f"the label's column cannot be told from {column!r}; give --label")
    tables.others.remove(column)
    _refuse_misplaced_texts(tables)
    survey, unused = survey_rows(tables)
    survey.text, survey.encoder = column, describe_encoder(encoder)
    survey.private_remarks += remarks
    if unused:
        names = listing([each.name for each in unused])
        survey.remarks.append(f"the study is of {column!r} alone, so {names} is not used")
    if "task" not in survey.task_keys and (prevalence := survey.task_keys.pop("prevalence", None)):
        survey.rarest_share = min(prevalence, 1 - prevalence)
    survey.layouts = settle_layouts(tables.sites, [c for c in tables.outcomes if not c.is_whole])
    for file, layout in zip(tables.sites, survey.layouts, strict=True):
        survey.remarks += describe(file, layout)
    return survey


def _refuse_misplaced_texts(tables: Tables) -> None:
    """Refuse a label that no other row has and that reads like a text, before anything lists it."""
    for label in tables.outcomes:
        odd = {
            t for t, rows in label.words.items() if rows == 1 and len(t.split()) >= _FEWEST_WORDS
        }
        for file in tables.sites if odd else ():
            for chunk in file.chunks([label.name]):
                for text in filter(odd.__contains__, chunk[label.name]):
                    complaint = "is free text, and no label; check that its cells are in order"
                    raise file.error(chunk, label.name, text, complaint)


def _of_empty_texts(file: TableFile, column: str, *, is_site: bool) -> list[str]:
    """Return a remark if some of a file's texts are empty. Raise `InputError` if all are."""
    rows = empty = 0
    for chunk in file.chunks([column]):
        check_cells(file, chunk, column)
        rows, empty = rows + len(chunk.lines), empty + sum(map(is_empty, chunk[column]))
    if empty == rows:
        raise no_text_in(file, column)
    fate = "are left out" if is_site else "are read as texts of no words"
    return [f"{file.path.name!r} has no text in {empty} of its rows, which {fate}"] * bool(empty)
