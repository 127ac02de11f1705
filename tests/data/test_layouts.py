"""A file's separator, header and decimal mark are settled once, and rows of totals are refused."""

import numpy as np
import pytest

from secure_fed import InputError, Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.data.read import read
from secure_fed.data.table_file import TableFile
from secure_fed.study.keys.data_keys import Column, Data
from tests.data.tables import FORMATS, write


def text(site, separator=",", decimal=".", above="", digits=1):
    rng = np.random.default_rng(site)
    lines = [["age", "bmi", "sex", "y"]]
    for n in range(40):
        bmi = f"{rng.uniform(18, 35):.{digits}f}".replace(".", decimal)
        lines.append([str(rng.integers(30, 90)), bmi, "fm"[n % 2], str(n // 2 % 2)])
    return above + "".join(separator.join(line) + "\n" for line in lines)


def drafted(folder, first, others=None, **options):
    sites = [folder / f"{name}.csv" for name in "abc"]
    for site, path in enumerate(sites):
        path.write_text(text(site, **(others or {})) if site else first)
    notes = draft_study(sites, None, "y", folder / "study.toml", force=True, **options)
    return Study.load(folder / "study.toml"), "\n".join(notes)


def rows_of(study):
    return read(study["sites.a.path"], study.compiled.plan.data_of("a"), "required")


@pytest.mark.parametrize(
    ("form", "layout"),
    [
        ({"separator": ";", "decimal": ","}, {"separator": ";", "decimal": ","}),
        ({"separator": "\t", "above": "Export\n\n"}, {"separator": "\t", "header_line": 3}),
        ({"above": "#Age,BMI,Sex,Y\n#years,kg/m2,text,flag\n"}, {"header_line": 3}),
        ({"above": "# a note, with, commas, in it\n" * 70}, {"header_line": 71}),
        ({"above": "Ward,North,Year,2020\n"}, {"header_line": 2}),
    ],
)
def test_init_writes_down_a_layout_and_no_digest_has_it(tmp_path, form, layout):
    clean = drafted(tmp_path, text(0))[0]
    wanted = rows_of(clean).digest()
    study, notes = drafted(tmp_path, text(0, **form))
    assert study.compiled.plan.data_of("a").layout.model_dump(exclude_none=True) == layout
    assert "'a.csv' is read with" in notes
    assert (rows_of(study).digest(), study.digest) == (wanted, clean.digest)
    assert rows_of(clean).digest() == wanted  # as at a site whose file init never saw


def test_a_stated_layout_is_strict(tmp_path):
    study = drafted(tmp_path, text(0, ";", ","))[0]
    (tmp_path / "a.csv").write_text(text(0))
    with pytest.raises(InputError, match=r"no column.*correct or remove sites\.NAME\.layout"):
        rows_of(study)
    (tmp_path / "a.csv").write_text(text(0, ";", ",") + "50;1.250;f;0\n")
    with pytest.raises(InputError, match=r"line 42, column 'bmi'.*decimal mark is the comma"):
        rows_of(study)


@pytest.mark.parametrize("mark", ".,")
def test_init_asks_for_a_decimal_mark_that_no_cell_shows(tmp_path, mark):
    form = {"separator": ";", "decimal": mark, "digits": 3}
    with pytest.raises(InputError, match=r"a\.csv, column 'bmi'.*give --decimal"):
        drafted(tmp_path, text(0, **form), form)
    assert abs(rows_of(drafted(tmp_path, text(0, **form), form, decimal=mark)[0]).x).max() <= 1


def test_a_point_that_groups_thousands_is_refused(tmp_path):
    data = Data(kind="table", label="y", classes=[0, 1], columns={"g": Column(range=[500, 5000])})
    for cells in (["950", "3.250"], ["3.250", "2.900"]):
        with pytest.raises(InputError, match="decimal point or a thousands separator"):
            read(write(tmp_path / "a.csv", {"g": cells, "y": [0, 1]}), data, "required")


def test_a_header_may_itself_begin_with_a_hash(tmp_path):
    (tmp_path / "a.csv").write_text("# made in May\n#,sex,ward\n1,f,east\n2,m,west\n3,f,west\n")
    assert TableFile(tmp_path / "a.csv").header == ["#", "sex", "ward"]


def test_the_owner_is_shown_the_layout(tmp_path):
    study = drafted(tmp_path, text(0, ";", above="Export\n"))[0]
    assert ("the header is on line 2, and ';' separates the cells", False) in rows_of(
        study
    ).account()


AMOUNTS = Data(
    kind="table",
    task="regression",
    label="y",
    label_range=[0, 9],
    columns={"age": Column(range=[0, 100]), "bmi": Column(range=[0, 50])},
)


def patients(first="id"):
    rng = np.random.default_rng(0)
    numbers = {name: rng.uniform(2, 9, 40).round(1).tolist() for name in ("age", "bmi", "y")}
    names = [f"P{n:03}" for n in range(40)] if first == "id" else ["east", "west"] * 20
    return {first: names, **numbers}


def with_row(table, caption, summary, at=40, start=0):
    return {
        name: [*own[:at], round(float(summary(own[start:at])), 2) if n else caption, *own[at:]]
        for n, (name, own) in enumerate(table.items())
    }


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_row_of_totals_is_refused_in_every_format(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", with_row(patients(), "Total", sum))
    with pytest.raises(InputError, match=r"line 4[12] is a row of totals"):
        read(path, AMOUNTS, "required")


@pytest.mark.parametrize(
    ("table", "line"),
    [
        (with_row(patients(), "", sum), 42),
        (with_row(patients(), "Alle Patienten", sum), 42),
        (with_row(patients(), "Median", np.median), 42),
        (with_row(patients("ward"), "Mean", np.mean), 42),
        (with_row(patients("ward"), "east Total", sum, at=20), 22),
        (
            with_row(patients("ward"), "Total", lambda _: 7, at=0)
            | {"ward": ["Total", *patients()["id"]]},
            2,
        ),
    ],
)
def test_totals_are_found_by_their_caption_or_by_their_numbers(tmp_path, table, line):
    with pytest.raises(InputError, match=f"line {line} is a row of totals"):
        read(write(tmp_path / "a.csv", table), AMOUNTS, "required")


def test_a_total_gastrectomy_and_an_outlier_are_patients(tmp_path):
    table = patients() | {"id": ["Partial", "Subtotal", "Total", "Total"] * 10}
    table["bmi"][-1] = 400.5
    assert len(read(write(tmp_path / "a.csv", table), AMOUNTS, "required")) == 40
