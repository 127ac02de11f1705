"""No row is lost, and no cell is misread, in any format of table."""

import re
import time
import zipfile
from datetime import date

import numpy as np
import openpyxl
import pandas
import pyarrow
import pytest

from secure_fed import InputError
from secure_fed.app.drafting.draft import draft_study
from secure_fed.data.formats import statistics
from secure_fed.data.read import read, stream
from secure_fed.data.table_file import TableFile
from secure_fed.data.tables import read_records
from secure_fed.study.keys.data_keys import Column, Data
from secure_fed.study.study import Study
from tests.data.tables import FORMATS, write


def study(**columns):
    columns = columns or {"age": Column(range=[0, 100])}
    return Data(kind="table", label="y", classes=["no", "yes"], columns=columns)


def column(path, name="age", data=None):
    found = [piece.columns[name] for piece in read_records(path, data or study(), "required")]
    values = np.concatenate([getattr(part, "values", getattr(part, "codes", 0)) for part in found])
    return [None if np.isnan(value) else value for value in values.tolist()]


def ages(tmp_path, text):
    (tmp_path / "site.csv").write_text(text, newline="")
    return column(tmp_path / "site.csv")


def with_notes(notes, order=("age", "y", "note")):
    rows = [{"age": n % 100, "y": "no", "note": notes.get(n, "fine")} for n in range(300)]
    return "\n".join([",".join(order), *(",".join(str(row[k]) for k in order) for row in rows)])


@pytest.mark.parametrize(
    "order", [("age", "y", "note"), ("note", "age", "y"), ("y", "note", "age")]
)
@pytest.mark.parametrize(
    "notes",
    [
        {100: '"short of breath'},
        {298: '"short of breath'},
        {100: '"', 200: '"'},
        {100: '"', 101: '"'},
        {100: '"tall', 150: "5'11\""},
        {100: '"tall', 150: '"quoted, and well"'},
    ],
)
def test_a_stray_quote_is_refused_at_its_line(tmp_path, order, notes):
    with pytest.raises(InputError, match=f"line {min(notes) + 2} opens a quote"):
        ages(tmp_path, with_notes(notes, order))


@pytest.mark.parametrize("order", [("age", "y", "note"), ("note", "age", "y")])
@pytest.mark.parametrize(
    "note", ['"two\nlines"', '"fell, hurt, knee\r\nice, rest, ""up"""', '"a\n\nb" ', "5'11\" tall"]
)
def test_a_note_of_several_lines_is_one_cell(tmp_path, order, note):
    assert ages(tmp_path, with_notes({7: note, 8: note}, order)) == [*range(100)] * 3


@pytest.mark.parametrize("order", ["y,age,note", "note,age,y"])
def test_a_stray_quote_in_a_note_with_commas_is_refused(tmp_path, order):
    notes = ['"short of breath, tired', "fine", 'small, 5 ft 2"']
    rows = [{"y": "no", "age": "50", "note": note} for note in ["fine"] * 5 + notes]
    lines = [",".join(row[name] for name in order.split(",")) for row in rows]
    (tmp_path / "a.csv").write_text("\n".join([order, *lines]))
    with pytest.raises(InputError, match="line 7 opens a quote"):
        list(TableFile(tmp_path / "a.csv").chunks(["age"]))


def test_a_stray_quote_in_the_header_or_far_from_the_end(tmp_path):
    with pytest.raises(InputError, match="line 1 opens a quote"):
        ages(tmp_path, 'age,y,"note\n1,no,a\n2,no,b"\n3,no,c\n')
    with pytest.raises(InputError, match="line 3 opens a quote"):
        ages(tmp_path, 'age,y,note\n1,no,\n2,no,"a\n' + "3,no,fine\n" * 20_000)
    with pytest.raises(InputError, match=r"line 3 is not valid CSV.*check its quotes"):
        ages(tmp_path, 'age,y,note\n1,no,\n2,no,"a\n' + f"3,no,{'fine ' * 50}\n" * 20_000)


def test_only_a_name_in_use_must_be_distinct(tmp_path):
    assert ages(tmp_path, "Complete?,age,Complete?,y\nYes,1,Yes,no\n") == [1]


@pytest.mark.parametrize(
    "text",
    [
        "age\ty\n7\t30\tno\n9\t30\tyes\n",
        '"age" "y"\n"7" 30 "no"\n"9" 30 "yes"\n',
        '"id","age","y"\n"7",1,30,"no"\n"9",1,30,"yes"\n',
    ],
)
def test_r_writes_a_name_before_each_row(tmp_path, text):
    assert ages(tmp_path, text) == [30, 30]
    assert next(stream(tmp_path / "site.csv", study(), "ignored", "test")).names == ("7", "9")


def test_an_unquoted_comma_in_every_row_is_not_taken_for_rs_names(tmp_path):
    (tmp_path / "a.csv").write_text("id,name,age\nP1,Zobak, Ana,50\nP2,Zodim, Jo,60\n")
    with pytest.raises(InputError, match=r"line 2 has 4 cells"):
        list(TableFile(tmp_path / "a.csv").chunks(["id"]))


def test_a_header_that_lacks_its_last_name_is_not_taken_for_rs(tmp_path):
    with pytest.raises(InputError):
        ages(tmp_path, "id,age,y\n1,30,5,no\n2,30,5,no\n3,41,5,no\n")


def rewritten(path, change, part="xl/worksheets/sheet1.xml"):
    with zipfile.ZipFile(path) as old:
        parts = {name: old.read(name).decode() for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, text in parts.items():
            new.writestr(name, change(text) if name == part else text)
    return path


def test_a_formula_is_its_stored_value_or_is_refused(tmp_path):
    def book(value, **more):
        path = write(tmp_path / "a.xlsx", {"age": [1, "=40+2"], "y": ["no"] * 2, **more})
        return rewritten(path, lambda text: re.sub(r"<v ?/>|<v></v>", value, text, count=1))

    assert column(book("<v>42</v>", unused=[1, "=2"])) == [1, 42]
    for placeholder in ("", "<v>0</v>"):
        with pytest.raises(InputError, match=r"line 3, column 'age'.*has no stored value"):
            column(book(placeholder))
    saved = rewritten(
        book("<v>0</v>"), lambda text: text.replace('fullCalcOnLoad="1"', ""), "xl/workbook.xml"
    )
    assert column(saved) == [1, 0]


def test_a_cell_that_is_merged_downward_counts_for_each_row(tmp_path):
    book = openpyxl.load_workbook(
        path := write(tmp_path / "a.xlsx", {"y": ["no"] * 4, "age": [5, None, None, None]})
    )
    book.active.merge_cells("B2:B4")
    book.save(path)
    assert column(path) == [5, 5, 5, None]


def test_parquets_single_precision_and_bytes_match_the_study(tmp_path):
    table = {
        "age": pyarrow.array([30, -99.9, 0.1], pyarrow.float32()),
        "grade": pyarrow.array([0.1, 0.2, None], pyarrow.float32()),
        "sex": pyarrow.array([b"M", b"F", None]),
        "y": pyarrow.array(["no"] * 3).dictionary_encode(),
        "unused": [[1], [], None],
    }
    data = study(
        age=Column(range=[0, 100], missing=[-99.9]),
        grade=Column(categories=[0.1, 0.2]),
        sex=Column(categories=["M", "F"]),
    )
    path = write(tmp_path / "a.parquet", table)
    assert column(path, "age", data) == [30, None, np.float32(0.1)]
    assert column(path, "grade", data) == column(path, "sex", data) == [0, 1, -1]
    with pytest.raises(InputError, match="is not one value"):
        read(path, study(unused=Column(range=[0, 1])), "required")


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_row_is_blank_only_if_every_column_is(tmp_path, suffix):
    table = {"age": [1.0, None, None, 4.0], "other": ["a", "b", "", "d"]}
    x = read(write(tmp_path / f"a.{suffix}", table), study(), "ignored").x
    assert x[:, 0].tolist() == pytest.approx([-0.98, 0, -0.92])


LABELS = {"sex": {1: "male", 2: "female"}, "y": {0: "no", 1: "yes"}, "age": {77: "Refused"}}


def survey(path, **options):
    table = {"age": [*range(60, 90)], "sex": [1, 2, 2] * 10, "y": [0, 1] * 15}
    return write(path, table, **options)


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_a_study_may_list_value_labels_or_codes(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(statistics, "CELLS_AT_A_TIME", 15)  # the rows come in several batches
    path = survey(tmp_path / f"a.{suffix}", variable_value_labels=LABELS)
    for names in (["female", "male"], [2, 1]):
        assert column(path, "sex", study(sex=Column(categories=names))) == [1, 0, 0] * 10
    assert read(path, study(), "required").y.tolist() == [0, 1] * 15
    refused = study(age=Column(range=[0, 100], missing=["refused"]))
    assert column(path, "age", refused) == [None if age == 77 else age for age in range(60, 90)]


def test_declared_missing_values_dates_and_statas_floats(tmp_path):
    declared = {"age": [{"lo": 88, "hi": 99}, 60]}
    path = survey(tmp_path / "a.sav", variable_value_labels=LABELS, missing_ranges=declared)
    assert column(path) == [None, *range(61, 88), None, None]
    table = {"age": [1, "a"], "seen": [date(2020, 2, 27), None], "y": ["no", "no"]}
    path = write(tmp_path / "b.dta", table, missing_user_values={"age": ["a"]})
    assert column(path) == [1, None]
    dated = study(seen=Column(dates=["2020-01-01", "2020-12-31"]))
    assert column(path, "seen", dated) == [date(2020, 2, 27).toordinal(), None]
    floats = pandas.DataFrame({"age": np.float32([0.1, -99.9]), "y": "no"})
    floats.to_stata(tmp_path / "c.dta", write_index=False)
    coded = study(age=Column(range=[0, 1], missing=[-99.9]))
    assert column(tmp_path / "c.dta", "age", coded) == [0.1, None]


@pytest.mark.parametrize(("third", "sexes"), [("c.sav", ["female", "male"]), ("c.xpt", ["1", "2"])])
def test_init_uses_value_labels_where_every_file_has_them(tmp_path, third, sexes):
    sites = [survey(tmp_path / name, variable_value_labels=LABELS) for name in ("a.sav", "b.dta")]
    labels = {"variable_value_labels": LABELS} if third == "c.sav" else {}
    sites.append(survey(tmp_path / third, **labels))
    draft_study(sites, None, "y", tmp_path / "study.toml")
    data = Study.load(tmp_path / "study.toml").compiled.settings.data
    assert (data.columns["sex"].categories, data.columns["age"].missing) == (sexes, ["Refused"])
    first, _, last = (read(site, data, "required") for site in sites)
    assert (first.y.tolist(), first.x[:, 1:].tolist()) == (last.y.tolist(), last.x[:, 1:].tolist())


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "sav", "dta", "xpt"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", {"age": [*range(300)], "y": ["no"] * 300})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5 // 8 * 8 + 4])
    with pytest.raises(InputError, match=rf"a\.{suffix} (is|ends)"):
        column(path)


def test_an_r_file_is_named_as_one(tmp_path):
    (tmp_path / "a.RData").write_bytes(b"X\n")
    with pytest.raises(InputError, match=r"is an R file.*write\.csv"):
        read(tmp_path / "a.RData", study(), "required")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>', "past the end"),
        ('<row r="1"><c r="A1"><v>1</v></c></row>', "no readable workbook"),
        ("<row/>" * 2_000_000, "unpacks to"),
    ],
    ids=["far row", "row out of order", "many rows"],
)
def test_a_small_workbook_that_expands_is_refused(tmp_path, rows, message):
    path = write(tmp_path / "a.xlsx", {"age": [1], "y": ["no"]})
    with pytest.raises(InputError, match=message):
        column(rewritten(path, lambda text: text.replace("</sheetData>", rows + "</sheetData>")))


def test_a_parquet_dictionary_is_not_expanded(tmp_path):
    long = pyarrow.DictionaryArray.from_arrays([0] * 20_000, ["x" * 10**6])
    table = {"age": [1] * 20_000, "y": ["no"] * 20_000, "note": long}
    path = write(tmp_path / "a.parquet", table, store_schema=False, write_statistics=False)
    started = time.process_time()
    assert column(path, "note", study(note=Column(categories=["a"]))) == [-2] * 20_000
    assert time.process_time() - started < 10


def test_a_line_with_no_end_is_refused(tmp_path):
    with pytest.raises(InputError, match="has a line of over"):
        ages(tmp_path, "age,y\n" + "," * 5_000_000)
