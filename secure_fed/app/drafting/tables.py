"""Survey tables: find the label, the patient and the columns that a model may use."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from secure_fed.app.drafting import outcomes
from secure_fed.app.drafting.choice import Choice
from secure_fed.app.drafting.disclosure import CellRule
from secure_fed.app.drafting.events import event_last
from secure_fed.app.drafting.holders import Holders, People
from secure_fed.app.drafting.kinds import Guess, guess_dates, guess_kind
from secure_fed.app.drafting.layouts import describe, settle_layouts
from secure_fed.app.drafting.leaks import LabelledCells, copies_label, gives_label_away
from secure_fed.app.drafting.mismatches import OR_LEAVE_OUT, refuse_mismatch
from secure_fed.app.drafting.people import Who, who_is_in
from secure_fed.app.drafting.profile import FileCensus, Profile
from secure_fed.app.drafting.scales import needs_scales, with_scale
from secure_fed.app.drafting.screening import screen, screen_classes
from secure_fed.app.drafting.survey import Survey, classes_of, distinct, rarest
from secure_fed.data import cells, headings, synonyms
from secure_fed.data.formats.packed import any_has
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError, Problems
from secure_fed.study.keys.data_keys import Column
from secure_fed.study.keys.spelling import category_key, listing, normalise
from secure_fed.tasks import TASKS

_MANY_CLASSES = 12
_WHY_LEFT_OUT = {
    Who.PATIENT: "it looks like an identifier",
    Who.RECORD: "it looks like an identifier or free text",
    Who.PERSONAL: "it looks like people's names or contact details",
}


class Tables:
    """The sites' files and then the target's, if it has one, with their cells counted.

    With `keeps_cells`, the sites' cells stay in memory, for a caller that will need all the rows.
    """

    def __init__(
        self,
        sites: Sequence[Path],
        target: Path | None,
        choice: Choice,
        *,
        keeps_cells: bool = False,
    ) -> None:
        problems, self.files = Problems(), list[TableFile]()
        for path in [*sites, *([target] if target else [])]:
            with problems.gather():
                self.files.append(TableFile(path, choice.reading))
        problems.raise_any()
        self.sites, self.target = self.files[: len(sites)], self.files[-1] if target else None
        for file in self.sites if keeps_cells else ():
            file.keep_cells()
        self._names: dict[str, str] = {}  # in the first site's order and spelling
        for name in (name for file in self.sites for name in file.header if name):
            self._names.setdefault(normalise(name), name)
        self._names.pop(headings.ROW_NAME, None)
        names = choice.columns(self.sites[0], lambda: _guess_label(self.sites[0], self.target))
        self.labels = [self.spelling(n, "--time" if n == choice.time else "--label") for n in names]
        self.choice, self.label = choice, self.labels[0]
        unused = [*self.labels, *(self.spelling(name, "--leave-out") for name in choice.left_out)]
        others = [name for name in self._names.values() if name not in unused]
        self.local = [n for n in others if 2 * sum(n in file for file in self.sites) <= len(sites)]
        others = [name for name in others if name not in self.local]
        self.repeated = [n for n in others if any(file.repeats(n) for file in self.files)]
        self.others = [name for name in others if name not in self.repeated]
        self.census, self.rows = FileCensus(self.label), list[int]()
        for file in self.files:
            names = [*self.labels, *self.others]
            if file is self.target:  # it need not have the label, nor what is left out
                names = [name for name in names if name in file] or self.others
            with problems.gather():
                self.rows.append(self.census.count(file, names, is_site=file is not self.target))
        problems.raise_any()
        self.outcomes = [self.census.profile(name) for name in self.labels]
        self.rule, self.people = CellRule(), People(self.files, len(sites), [], None)

    def spelling(self, name: str, option: str) -> str:
        """Return the sites' own spelling of a column that the user named with this option."""
        if normalise(name) not in self._names:
            known = self.sites[0].shown_header()
            raise InputError(f"the sites have no column {name!r}; give {option} one of {known}")
        return self._names[normalise(name)]


def survey_tables(tables: Tables) -> Survey:
    """Survey the outcome and every column, and keep the columns that a study may safely list."""
    survey, columns = survey_rows(tables)
    label = tables.outcomes[0]
    pairs_of = None
    if survey.task_keys.get("task"):
        pairs_of = outcomes.label_pairs(tables.sites, survey.outline, [c.name for c in columns])
    for column in columns:
        holders = tables.people.of(column)
        refuse_mismatch(column, holders.names)
        guess = _guess(column, holders)
        if guess.fault and tables.choice.is_analysis:
            raise InputError(f"in the column {column.name!r}, {guess.fault}, {OR_LEAVE_OUT}")
        pairs = pairs_of(column.name) if pairs_of else [(column.with_label(label), False)]
        if guess.column and _gives_away(pairs, guess.column.missing, tables.choice):
            why = "it gives the label away, as if it were recorded afterwards"
            guess = Guess.left_out(column.name, why)
        guess = screen(guess, column, holders, tables.rule, tables.choice)
        if found := guess.column:
            scaled = with_scale(found, column.numbers) if needs_scales(survey) else found
            survey.columns[column.name] = scaled
            survey.remarks += _of_spellings(column)
            if found.range == [0, 1] and _is_flag(column):
                survey.flags.add(column.name)
        survey.remarks += guess.remarks
    if not survey.columns:
        raise InputError(
            f"{tables.sites[0].path} has no column that a model could use; add numbers or "
            "categories or, to learn from a column of free text, give --text COLUMN",
            *survey.remarks,
        )
    if tables.target:
        tables.target.require(list(survey.columns))
    survey.remarks += _of_markers(survey.columns)
    numbers = [c for c in columns if c.name in survey.columns and survey.columns[c.name].range]
    numbers += [column for column in tables.outcomes if not column.is_whole]
    survey.layouts = settle_layouts(tables.sites, numbers)
    for file, layout in zip(tables.sites, survey.layouts, strict=True):
        survey.remarks += describe(file, layout)
    return survey


def _is_flag(column: Profile) -> bool:
    values = column.numbers.values
    return bool(values[(values >= 0) & (values <= 1)].tolist() == [0, 1])


def _gives_away(
    labels: Iterable[tuple[LabelledCells, bool]], missing: Sequence[str], choice: Choice
) -> bool:
    """Return whether a column leaks the label. A predictor that is merely strong does not."""
    return choice.method != "statistics" and any(
        copies_label(pairs)
        if is_number
        else gives_label_away(pairs, missing, without_error=choice.is_analysis)
        for pairs, is_number in labels
    )


def _of_markers(columns: Mapping[str, Column]) -> list[str]:
    """Return a remark for each usual marker, naming the columns where it is read as missing."""
    found = defaultdict[str, list[str]](list)
    for name, column in columns.items():
        for marker in filter(cells.is_missing, column.missing):
            found[marker].append(name)
    return [f"in {listing(names)}, {each!r} is read as missing" for each, names in found.items()]


def _of_spellings(column: Profile) -> list[str]:
    """Return a remark for each value that the files spell in several ways, such as TRUE and 1."""
    answers = {t: same for t, same in column.same.items() if synonyms.is_answer(t)}
    remarks = []
    for same in distinct(answers.values()):
        texts = distinct(text for text in answers if answers[text] == same)
        if others := [text for text in texts if normalise(text) != normalise(same)]:
            remarks.append(f"in {column.name!r}, {listing(others)} is read as {same!r}")
    return remarks


def survey_rows(tables: Tables) -> tuple[Survey, list[Profile]]:
    """Survey the outcome, patients and identifiers. Also return the other columns' profiles."""
    patient = tables.choice.patient
    columns = [tables.census.profile(name) for name in tables.others]
    found = {c: who for c in columns if (who := who_is_in(c)) and not guess_dates(c)}
    for column in found:  # a spreadsheet's serial numbers for dates look like identifiers
        refuse_mismatch(column, [file.path.name for file in tables.sites], only_dates=True)
    if patient is None:
        chosen = _best([column for column, who in found.items() if who is Who.PATIENT])
    else:
        name = tables.spelling(patient, "--patient")
        if name not in tables.others:
            raise InputError(
                f"{name!r} is the label, or not one column at every site; give --patient another"
            )
        chosen = columns[tables.others.index(name)]
    sites = len(tables.sites)
    people = list(map(len, chosen.values_by_file[:sites])) if chosen else tables.rows[:sites]
    tables.rule = CellRule.for_study(tables.choice.min_cell, sum(people))
    if chosen:
        tables.people = People(tables.files, sites, [*tables.labels, *tables.others], chosen.name)
    has_classes = TASKS[tables.choice.task].has_classes
    survey = _survey_labels(tables) if has_classes else _survey_outcome(tables)
    survey.encoding = tables.choice.encoding
    for name, markers in survey.task_keys.get("label_missing", {}).items():
        survey.remarks.append(f"in {name!r}, {listing(markers)} means that there is no outcome")
    if tables.rule != CellRule(tables.choice.min_cell):
        survey.remarks.append(
            "the files have so few rows that they are taken as examples: the ranges and "
            "categories may single out a patient or a site, so draft again from the real files"
        )
    for name in tables.local:
        survey.remarks.append(f"{name!r} is left out: at most half of the sites have that column")
    for name in tables.repeated:
        survey.remarks.append(f"{name!r} is left out: several columns have that name")
    for column in tables.outcomes:
        survey.remarks += _of_spellings(column)
    if chosen:
        _take_patient(survey, tables, chosen, is_guess=patient is None)
    plain = [c for c, who in found.items() if who is Who.RECORD and _could_be_id(c)]
    if identifier := _best(plain) or chosen:
        survey.id = identifier.name
    for column, who in found.items():
        if column is not chosen:
            survey.remarks.append(f"{column.name!r} is left out: {_WHY_LEFT_OUT[who]}")
    return survey, [c for c in columns if c not in found and c is not chosen]


def _survey_labels(tables: Tables) -> Survey:
    label, sites, choice = tables.outcomes[0], len(tables.sites), tables.choice
    name = repr(label.name)
    values, missing = outcomes.outcome_values(label, sites, is_amount=False)
    classes = classes_of(values, f"the column {name}", category_key)
    ordered, remarks = event_last(classes, name, choice)
    is_one_against_rest = len(ordered) < len(classes)
    kept, merged = screen_classes(
        classes if is_one_against_rest else ordered,
        label.name,
        tables.people.of(label),
        tables.rule,
        is_counted_only=choice.method == "statistics",
        against_rest=ordered[1] if is_one_against_rest else None,
    )
    classes = ordered if is_one_against_rest else kept
    gaps = set(map(normalise, missing))
    given = [
        Counter({t: n for t, n in seen.items() if t in label.present and normalise(t) not in gaps})
        for seen in label.by_file
    ]
    survey = Survey([], classes, label=label.name, remarks=remarks + merged)
    _count_labelled(survey, tables, [own.total() for own in given])
    if missing:
        survey.task_keys["label_missing"] = {label.name: missing}
    at_sites = sum(given[:sites], Counter[str]())
    survey.rarest_share = rarest(at_sites) if len(classes) > 2 else None
    if len(classes) == 2:
        events = sum(n for t, n in at_sites.items() if category_key(t) == category_key(classes[1]))
        survey.task_keys["prevalence"] = outcomes.rounded_share(events / at_sites.total())
    elif len(classes) > _MANY_CLASSES and not label.words:
        survey.remarks.append(
            f"{label.name!r} is taken as {len(classes)} classes; if it is an amount, give "
            "--task regression"
        )
    return survey


def _survey_outcome(tables: Tables) -> Survey:
    """Survey the outcome of any task but classification."""
    sites, columns = len(tables.sites), tables.outcomes
    keys = outcomes.label_keys(columns, sites, tables.choice)
    if "time" in keys:
        outcomes.hide_rare_events(keys, tables.people.of(columns[0]), tables.rule)
    survey = Survey([], [], task_keys={"task": tables.choice.task} | keys)
    known = [outcomes.labels_in(file, survey.outline) for file in tables.files]
    _count_labelled(survey, tables, list(map(len, known)))
    gaps = set(map(normalise, survey.outline.missing_in_label(columns[-1].name)))
    amounts = cells.exact_values(texts := columns[-1].texts)
    if gaps:
        amounts[[normalise(text) in gaps for text in texts]] = math.nan
    extremes = tables.people.of(columns[-1]).extremes(amounts, tables.rule.tail, sites_only=True)
    outcomes.measure(survey, known[:sites], tables.rule, extremes)
    return survey


def _count_labelled(survey: Survey, tables: Tables, labelled: Sequence[int]) -> None:
    """Set the survey's row counts. `labelled` counts each file's rows that have an outcome."""
    survey.site_rows = list(labelled[: len(tables.sites)])
    for file, rows, count in zip(tables.sites, tables.rows, labelled, strict=False):
        if not count:
            raise InputError(
                f"{file.path}, column {tables.label!r} has no outcome in any row; fill it in, or "
                "leave this site out"
            )
        if rows > count:
            survey.private_remarks.append(
                f"{file.path.name!r} has no label in {rows - count} of its rows, which are left out"
            )
    if tables.target:
        survey.target_rows = tables.rows[-1]
        survey.target_labelled = sum(labelled[len(tables.sites) :]) > 0


def _take_patient(survey: Survey, tables: Tables, column: Profile, *, is_guess: bool) -> None:
    survey.patient = column.name
    if is_guess:
        survey.remarks.append(
            f"{column.name!r} repeats, so it is taken as the patient, whose rows are held out and "
            "protected together; if it is not, remove data.patient or give --patient"
        )
    for place, file in enumerate(tables.sites):
        values = column.values_by_file[place]
        if gaps := tables.rows[place] - values.total():
            survey.private_remarks.append(
                f"{file.path.name!r} has no patient in {gaps} of its rows; fill them in"
            )
        survey.site_rows[place] = max(1, len(values))


def _best(identifiers: Sequence[Profile]) -> Profile | None:
    """Return the first column named like a patient's ID, else like any ID, else the first."""
    named = (headings.names_patient, headings.names_identifier)
    return max(identifiers, key=lambda c: [is_so(c.name) for is_so in named], default=None)


def _could_be_id(column: Profile) -> bool:
    is_distinct = sum(map(len, column.values_by_file)) > 0.9 * column.rows
    words = column.words.texts
    return is_distinct and not (any_has(words, " ") and any(" " in t.strip() for t in words))


def _guess(column: Profile, holders: Holders) -> Guess:
    for text, complaint in cells.UNREADABLE.items():
        if text in column.words.texts:
            return Guess.left_out(column.name, f"a cell {complaint}", is_fault=text != cells.NESTED)
    if len(column.numbers) < 2 and len({*map(category_key, column.present)}) < 2:
        return Guess.left_out(column.name, "it has one value, or none")
    return guess_dates(column) or guess_kind(column, holders)


def _guess_label(site: TableFile, target: TableFile | None) -> str:
    names = [name for name in site.header if name not in ("", headings.ROW_NAME)]
    absent = [name for name in names if target and name not in target]
    if len(absent) == 1:
        return absent[0]
    if "label" in site:
        return "label"
    raise InputError(f"a table needs a label column; add --label with one of {site.shown_header()}")
