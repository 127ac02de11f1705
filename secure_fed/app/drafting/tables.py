"""Survey tables: find the label, the patient and the columns that a model may use."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from secure_fed.app.drafting.disclosure import CellRule
from secure_fed.app.drafting.holders import Holders, People
from secure_fed.app.drafting.kinds import Guess, guess_dates, guess_kind
from secure_fed.app.drafting.leaks import gives_label_away
from secure_fed.app.drafting.missing import missing_codes
from secure_fed.app.drafting.outcomes import (
    Choice,
    label_keys,
    label_pairs,
    labels_in,
    measure,
    rounded_share,
)
from secure_fed.app.drafting.people import Who, who_is_in
from secure_fed.app.drafting.profile import Census, Profile
from secure_fed.app.drafting.scales import needs_scales, with_scale
from secure_fed.app.drafting.screening import screen, screen_classes
from secure_fed.app.drafting.survey import Survey, classes_of
from secure_fed.data import cells, headings
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError, Problems
from secure_fed.schema.spelling import listing, normalise

_MANY_CLASSES = 12
_WHY_LEFT_OUT = {
    Who.PATIENT: "it looks like an identifier",
    Who.RECORD: "it looks like an identifier or free text",
    Who.PERSONAL: "it looks like people's names or contact details",
}


class Tables:
    """The sites' files and then the target's, if it has one, with their cells counted."""

    def __init__(
        self, sites: Sequence[Path], target: Path | None, choice: Choice, encoding: str
    ) -> None:
        problems, self.files, self.encoding = Problems(), list[TableFile](), encoding
        for path in [*sites, *([target] if target else [])]:
            with problems.gather():
                self.files.append(TableFile(path, encoding))
        problems.raise_any()
        self.sites, self.target = self.files[: len(sites)], self.files[-1] if target else None
        self._names = {normalise(n): n for file in reversed(self.sites) for n in file.header if n}
        self._names.pop(headings.ROW_NAME, None)
        names = choice.columns(self.sites[0], lambda: _guess_label(self.sites[0], self.target))
        self.labels = [self.spelling(n, "--time" if n == choice.time else "--label") for n in names]
        self.choice, self.task, self.label = choice, choice.task, self.labels[0]
        others = [name for name in self._names.values() if name not in self.labels]
        self.repeated = [n for n in others if any(file.repeats(n) for file in self.files)]
        self.others = [name for name in others if name not in self.repeated]
        self.census, self.rows = Census(self.label), list[int]()
        for file in self.files:
            names = [*self.labels, *self.others]
            if file is self.target:  # it need not have the label, nor what is left out
                names = [name for name in names if name in file] or self.others
            with problems.gather():
                self.rows.append(self.census.count(file, names, is_site=file is not self.target))
        problems.raise_any()
        self.rule, self.people = CellRule(), People(self.files, len(sites), [], None)

    def spelling(self, name: str, option: str) -> str:
        """The sites' own spelling of a column that the user named."""
        if normalise(name) not in self._names:
            known = listing([*self._names.values()])
            raise InputError(f"the sites have no column {name!r}; give {option} one of {known}")
        return self._names[normalise(name)]

    def count_people_by(self, patient: str | None, site_people: Sequence[int]) -> None:
        """From here on, count patients where the rows name them, and otherwise rows."""
        self.rule = CellRule.for_study(self.choice.min_cell, sum(site_people))
        self.people = People(self.files, len(self.sites), [*self.labels, *self.others], patient)


def survey_tables(tables: Tables, patient: str | None) -> Survey:
    """`patient` is the user's choice, if any."""
    survey, label, columns = survey_rows(tables, patient)
    pairs_of = None
    if survey.task_keys.get("task"):
        pairs_of = label_pairs(tables.sites, survey.outline, [column.name for column in columns])
    for column in columns:
        holders = tables.people.of(column)
        guess = _guess(column, holders)
        pairs = pairs_of(column.name) if pairs_of else [column.with_label(label)]
        if guess.column and any(gives_label_away(each, guess.column.missing) for each in pairs):
            why = "it gives the label away, as if it were recorded afterwards"
            guess = Guess.left_out(column.name, why)
        guess = screen(guess, column, holders, tables.rule, counts_gaps=tables.choice.is_analysis)
        if found := guess.column:
            scaled = with_scale(found, column.numbers) if needs_scales(survey) else found
            survey.columns[column.name] = scaled
        survey.remarks += guess.remarks
    if not survey.columns:
        raise InputError(
            f"{tables.sites[0].path} has no column that a model could use; add numbers or "
            "categories",
            *survey.remarks,
        )
    if tables.target:
        tables.target.require(list(survey.columns))
    return survey


def survey_rows(tables: Tables, patient: str | None) -> tuple[Survey, Profile, list[Profile]]:
    """All but the features. Also gives the label, and the columns that identify nobody."""
    columns = [tables.census.profile(name) for name in tables.others]
    found = {c: who for c in columns if (who := who_is_in(c)) and not guess_dates(c)}
    if patient is None:
        chosen = _best([column for column, who in found.items() if who is Who.PATIENT])
    else:
        name = tables.spelling(patient, "--patient")
        if name not in tables.others:
            raise InputError(f"{name!r} is the label, or several columns; give --patient another")
        chosen = columns[tables.others.index(name)]
    sites = len(tables.sites)
    people = list(map(len, chosen.values_by_file[:sites])) if chosen else tables.rows[:sites]
    tables.count_people_by(chosen.name if chosen else None, people)
    label = tables.census.profile(tables.label)
    is_classes = tables.task == "classification"
    survey = _survey_labels(tables, label) if is_classes else _survey_outcome(tables, label)
    if tables.rule != CellRule(tables.choice.min_cell):
        survey.remarks.append(
            "the files have so few rows that they are taken as examples: the ranges and "
            "categories may single out a patient or a site, so draft again from the real files"
        )
    for name in tables.repeated:
        survey.remarks.append(f"{name!r} is left out: several columns have that name")
    if chosen:
        _take_patient(survey, tables, chosen, is_guess=patient is None)
    plain = [c for c, who in found.items() if who is Who.RECORD and _could_be_id(c)]
    if identifier := _best(plain) or chosen:
        survey.id = identifier.name
    for column, who in found.items():
        if column is not chosen:
            survey.remarks.append(f"{column.name!r} is left out: {_WHY_LEFT_OUT[who]}")
    return survey, label, [c for c in columns if c not in found and c is not chosen]


def _survey_labels(tables: Tables, label: Profile) -> Survey:
    for text, complaint in cells.UNREADABLE.items():
        if text in label.present:
            raise InputError(f"the label {label.name!r} has a cell that {complaint}")
    # A lone digit, such as the -1 of -1 and 1, is as likely a class.
    codes = [code for code in missing_codes(label.numbers) if abs(code) > 10]
    given = [
        Counter(
            {t: n for t, n in seen.items() if t in label.present and cells.number(t) not in codes}
        )
        for seen in label.by_file
    ]
    at_sites = given[: len(tables.sites)]
    classes = classes_of((t for seen in at_sites for t in seen), f"the column {label.name!r}")
    rows = tables.rows[: len(tables.sites)]
    is_counted_only = tables.choice.method == "statistics"
    classes, remarks = screen_classes(
        classes, label.name, tables.people.of(label), tables.rule, is_counted_only=is_counted_only
    )
    survey = Survey(rows, classes, label=label.name, encoding=tables.encoding, remarks=remarks)
    for file, seen, count in zip(tables.sites, at_sites, rows, strict=True):
        if gaps := count - seen.total():
            survey.remarks.append(
                f"{file.path.name!r} has no label in {gaps} of its rows; fill in or remove them"
            )
    if tables.target:
        survey.target_rows = tables.rows[-1]
        survey.target_labelled = len(given) > len(at_sites) and bool(given[-1])
    if len(classes) == 2:
        counts = [
            n for seen in at_sites for t, n in seen.items() if normalise(t) == normalise(classes[1])
        ]
        survey.task_keys["prevalence"] = rounded_share(
            sum(counts) / sum(seen.total() for seen in at_sites)
        )
    elif len(classes) > _MANY_CLASSES and not label.words:
        survey.remarks.append(
            f"{label.name!r} is taken as {len(classes)} classes; if it is an amount, give "
            "--task regression"
        )
    return survey


def _survey_outcome(tables: Tables, label: Profile) -> Survey:
    """For any task but classification."""
    sites, columns = len(tables.sites), [label, *map(tables.census.profile, tables.labels[1:])]
    texts = [[t for seen in c.by_file[:sites] for t in seen if t in c.present] for c in columns]
    survey = Survey(tables.rows[:sites], [], encoding=tables.encoding)
    survey.task_keys = {"task": tables.task} | label_keys(tables.task, tables.labels, texts)
    known = [labels_in(file, survey.outline) for file in tables.files]
    for file, y, count in zip(tables.sites, known, survey.site_rows, strict=False):
        if gaps := count - len(y):
            survey.remarks.append(
                f"{file.path.name!r} has no label in {gaps} of its rows; fill in or remove them"
            )
    amounts = tables.people.of(columns[-1]).extremes(_exact, sites_only=True)
    measure(survey, known[:sites], tables.rule, amounts)
    if tables.target:
        survey.target_rows, survey.target_labelled = tables.rows[-1], len(known[-1]) > 0
    return survey


def _exact(text: str) -> float:
    value = cells.number(text)
    return math.nan if value is None else value


def _take_patient(survey: Survey, tables: Tables, column: Profile, *, is_guess: bool) -> None:
    survey.patient = column.name
    if is_guess:
        survey.remarks.append(
            f"{column.name!r} repeats, so it is taken as the patient, whose rows are held out and "
            "protected together; if it is not, remove data.patient or give --patient"
        )
    for place, file in enumerate(tables.sites):
        values = column.values_by_file[place]
        if gaps := survey.site_rows[place] - values.total():
            survey.remarks.append(
                f"{file.path.name!r} has no patient in {gaps} of its rows; fill them in"
            )
        survey.site_rows[place] = max(1, len(values))


def _best(identifiers: Sequence[Profile]) -> Profile | None:
    """The first that is named as a patient's, else as any identifier, else the first."""
    named = (headings.names_patient, headings.names_identifier)
    return max(identifiers, key=lambda c: [is_so(c.name) for is_so in named], default=None)


def _could_be_id(column: Profile) -> bool:
    is_distinct = sum(map(len, column.values_by_file)) > 0.9 * column.rows
    return is_distinct and not any(" " in text.strip() for text in column.words)


def _guess(column: Profile, holders: Holders) -> Guess:
    for text, complaint in cells.UNREADABLE.items():
        if text in column.present:
            return Guess.left_out(column.name, f"a cell {complaint}")
    if len(column.numbers) < 2 and len(column.files_with) < 2:
        return Guess.left_out(column.name, "it has one value, or none")
    return guess_dates(column) or guess_kind(column, holders)


def _guess_label(site: TableFile, target: TableFile | None) -> str:
    names = [name for name in site.header if name not in ("", headings.ROW_NAME)]
    absent = [name for name in names if target and name not in target]
    if len(absent) == 1:
        return absent[0]
    if "label" in site:
        return "label"
    raise InputError(
        f"a table needs a label column; add --label with one of {listing(site.header)}"
    )
