"""A number's format in Excel, SPSS, Stata or SAS says what the cell means."""

import zipfile
from datetime import date, datetime, timedelta

import openpyxl
import pandas
import pyarrow
import pytest
import xlwt

from secure_fed import InputError
from secure_fed.data.read import read
from secure_fed.data.table_file import TableFile
from secure_fed.study.keys.data_keys import Data
from secure_fed.upgrade.data_keys import earlier_data
from tests.data.tables import write

CELLS = [
    (0.07, "0%", "7%"),
    (0.4567, "0.0%", "45.67%"),
    (45, '0"%"', "45"),
    (389, "0000", "0389"),
    (12.34, "0.0", "12.34"),
    (1.5, "[h]:mm:ss", "36:00:00"),
    (datetime(2020, 12, 25, 9, 30), "dd/mm/yyyy hh:mm", "2020-12-25T09:30:00"),
    (True, "General", "True"),
]


def first_row(path, encoding="utf-8"):
    file = TableFile(path, encoding)
    chunk = next(file.chunks(names := list(filter(None, file.header))))
    return [chunk[name][0] for name in names]


def as_xlsx(path, cells):
    book = openpyxl.Workbook()
    for place, (value, format_, _) in enumerate(cells, 3):  # the table begins at C2
        book.active.cell(2, place, f"c{place}")
        book.active.cell(3, place, value).number_format = format_
    book.save(path := path / "a.xlsx")
    return path


def as_strict(folder, cells):
    names = {
        b"schemas.openxmlformats.org/spreadsheetml/2006": b"purl.oclc.org/ooxml/spreadsheetml",
        b"schemas.openxmlformats.org/officeDocument/2006": b"purl.oclc.org/ooxml/officeDocument",
    }
    path = folder / "strict.xlsx"
    with zipfile.ZipFile(as_xlsx(folder, cells)) as old, zipfile.ZipFile(path, "w") as new:
        for part in old.namelist():
            stored = old.read(part)
            for usual, strict in names.items():
                stored = stored.replace(usual, strict)
            new.writestr(part, stored)
    return path


def as_xls(path, cells):
    book = xlwt.Workbook()
    sheet = book.add_sheet("patients")
    for place, (value, format_, _) in enumerate(cells, 2):
        sheet.write(1, place, f"c{place}")
        sheet.write(2, place, value, xlwt.easyxf(num_format_str=format_))
    book.save(path := path / "a.xls")
    return path


@pytest.mark.parametrize("save", [as_xlsx, as_strict, as_xls])
def test_a_workbooks_cells_are_what_they_show(tmp_path, save):
    assert first_row(save(tmp_path, CELLS)) == [shown for *_, shown in CELLS]


def test_an_escaped_line_break_and_an_error(tmp_path):
    path = write(tmp_path / "a.xlsx", {"sex": ["male_x000D_"], "bmi": ["#DIV/0!"]})
    assert first_row(path) == ["male\r", "#DIV/0!"]


def test_a_cell_far_from_the_table_is_refused_before_the_sheet_is_loaded(tmp_path):
    book = openpyxl.load_workbook(path := write(tmp_path / "a.xlsx", {"a": [1], "b": [2]}))
    book.active["XFD1000000"] = 1
    book.save(path)
    with pytest.raises(InputError, match="spans over 50,000,000 cells"):
        TableFile(path)


def test_a_web_page_that_is_named_xls_is_refused(tmp_path):
    (tmp_path / "a.xls").write_text("<html><table></table></html>")
    with pytest.raises(InputError, match=r"save it as \.xlsx"):
        TableFile(tmp_path / "a.xls")


DAY = (date(2020, 12, 25) - date(1960, 1, 1)).days
CHRISTMAS = "2020-12-25T00:00:00"


@pytest.mark.parametrize(
    ("suffix", "format_", "stored", "shown"),
    [
        ("dta", "%tdnn/dd/CCYY", DAY, CHRISTMAS),
        ("dta", "%dM_d,_CY", DAY, CHRISTMAS),
        ("dta", "%tcDDmonCCYY_HH:MM", DAY * 86_400_000, CHRISTMAS),
        ("dta", "%tm", 731, "2020-12-01"),
        ("dta", "%tq", 243, "2020-10-01"),
        ("dta", "%tcHH:MM", 36 * 3_600_000, "36:00:00"),
        ("dta", "%04.0f", 389, "0389"),
        ("dta", "%9.0g", 389, "389.0"),
        ("xpt", "MMDDYYS10.", DAY, CHRISTMAS),
        ("xpt", "DATETIME20.", DAY * 86_400, CHRISTMAS),
        ("xpt", "TIME8.", 48 * 3600, "48:00:00"),
        ("xpt", "PERCENT8.1", 0.45, "45%"),
        ("sav", "TIME8", 36 * 3600, "36:00:00"),
        ("sav", "DTIME11", 36 * 3600, "36:00:00"),
        ("sav", "EDATE10", (date(2020, 12, 25) - date(1582, 10, 14)).days * 86_400, CHRISTMAS),
        ("sav", "N4", 389, "0389"),
    ],
)
def test_a_statistics_files_formats(tmp_path, suffix, format_, stored, shown):
    path = write(tmp_path / f"a.{suffix}", {"x": [float(stored)]}, variable_format={"x": format_})
    assert first_row(path) == [shown]


def test_parquets_durations(tmp_path):
    table = {"x": pyarrow.array([timedelta(hours=36)], pyarrow.duration("ns"))}
    assert first_row(write(tmp_path / "a.parquet", table)) == ["36:00:00"]


@pytest.mark.parametrize("version", [114, 117])
def test_an_old_stata_file_is_read_in_the_stated_encoding_or_refused(tmp_path, version):
    stored = pandas.DataFrame({"town": ["Łódź".encode("cp1250").decode("latin-1")]})
    stored.to_stata(path := tmp_path / "a.dta", version=version, write_index=False)
    assert first_row(path, "cp1250") == ["Łódź"]
    with pytest.raises(InputError, match=r"does not say how its text is encoded.*--encoding"):
        first_row(path)


def test_a_model_of_format_1_reads_cells_as_it_was_trained_to(tmp_path):
    """The expected inputs are those that commit 07914b3 gives for these files and keys."""
    columns = {
        "c3": {"range": [0, 1]},
        "c4": {"categories": ["389", "4280"]},
        "c5": {"categories": ["no", "yes"]},
        "c6": {"categories": ["male", "male_x000D_"]},
    }
    keys = {"kind": "table", "label": "y", "classes": ["0", "1"], "columns": columns}
    cells = [(0.75, "0%"), ("0389", "@"), (True, "General"), ("male_x000D_", "@")]
    path = as_xlsx(tmp_path, [(*cell, "") for cell in cells])
    assert read(path, Data(**earlier_data(keys)), "ignored").x.tolist() == [[0.5, 1, 0, 0, 0, 0, 1]]
    keys["columns"] = {"x": {"range": [0, 2 * DAY]}}
    path = write(
        tmp_path / "a.dta",
        {"x": [DAY, 1, 2, 3, 4, DAY + 10]},
        variable_format={"x": "%tdnn/dd/CCYY"},
    )
    assert read(path, Data(**earlier_data(keys)), "ignored").x[0].tolist() == [0]
