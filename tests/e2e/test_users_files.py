"""Tables and image folders as people save them, from `init` to `predict` and `export`."""

import csv
import subprocess
import sys
from datetime import date, timedelta

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from benchmarks.studies import DATA, heart_study
from secure_fed import InputError, Study, load_model
from secure_fed.app.drafting.draft import draft_study
from secure_fed.app.predict import write_predictions
from secure_fed.data import spill
from secure_fed.data.read import read
from secure_fed.study.keys.data_keys import Column, Data
from tests import examples


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def typed(cell):
    try:
        return float(cell)
    except ValueError:
        return None if cell in ("", "?") else cell


def as_workbook(path, rows):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Patients")
    for row in [["Export of May"], [], *rows]:
        sheet.append([typed(cell) for cell in row])
    book.save(path := path.with_suffix(".xlsx"))
    return path


def as_parquet(path, rows):
    columns = {name: list(map(typed, cells)) for name, *cells in zip(*rows, strict=True)}
    pyarrow.parquet.write_table(pyarrow.table(columns), path := path.with_suffix(".parquet"))
    return path


def as_messy_text(path, rows):
    lines = [
        ";".join(f" {c.upper().replace('.', ',').replace('?', 'N/A')} " for c in r[::-1])
        for r in rows
    ]
    path.write_text("\ufeffKlinik Süd\r\n\r\n" + "\r\n;;\r\n".join(lines), "utf-8", newline="")
    return path


def as_tabs(path, rows):
    (path := path.with_suffix(".tsv")).write_text("\r".join(map("\t".join, rows)), newline="")
    return path


@pytest.mark.skipif(not (DATA / "heart").is_dir(), reason=f"no heart data in {DATA}")
def test_heart_files_saved_four_ways_give_the_same_predictions(tmp_path):
    forms = {
        "cleveland": as_workbook,
        "hungarian": as_parquet,
        "switzerland": as_tabs,
        "va": as_messy_text,
    }
    *sites, target = (
        save(tmp_path / f"{name}.csv", rows_of(DATA / "heart" / f"{name}.csv"))
        for name, save in forms.items()
    )
    draft_study(sites, target, "disease", tmp_path / "study.toml")
    examples.run(Study.load(tmp_path / "study.toml"), tmp_path / "saved", {"rounds": 3})
    examples.run(heart_study(tmp_path / "clean study", "va"), tmp_path / "clean", {"rounds": 3})
    write_predictions(
        tmp_path / "clean", DATA / "heart/va.csv", tmp_path / "clean.csv", force=False
    )
    for save in forms.values():
        data = save(tmp_path / "new.csv", rows_of(DATA / "heart/va.csv"))
        write_predictions(tmp_path / "saved", data, tmp_path / "saved.csv", force=True)
        assert rows_of(tmp_path / "saved.csv") == rows_of(tmp_path / "clean.csv")


DATED = Data(
    kind="table",
    label="y",
    classes=["0", "1"],
    columns={"seen": Column(dates=["2020-01-01", "2020-12-31"])},
)


def dated(tmp_path, *cells):
    rows = [["seen", "y"], *([cell, "0"] for cell in cells)]
    return read(examples.write_csv(tmp_path / "site.csv", rows), DATED, "required").x.tolist()


@pytest.mark.parametrize(
    "cells",
    [
        ("03/02/2020", "25/12/2020"),
        ("2/3/2020", "12/25/2020"),
        ("03.02.2020", "2020/12/25"),
        ("3 Feb 2020", "December 25, 2020"),
        ("03-FEB-2020", "2020-12-25T14:30:00Z"),
        ("2020-02-03 09:15", "12/25/2020 2:30 PM"),
    ],
)
def test_dates_in_any_spelling(tmp_path, cells):
    assert dated(tmp_path, *cells, "NA") == dated(tmp_path, "2020-02-03", "2020-12-25", "")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["03/02/2020", "04/05/2020"], "line 2.*the day or the month first"),
        (["25/12/2020", "12/25/2020", "03/02/2020"], "line 4.*the day or the month first"),
        (["3/2/20"], "four-digit year"),
        (["31/02/2020"], "not a date"),
    ],
)
def test_an_ambiguous_date_is_named(tmp_path, cells, message):
    with pytest.raises(InputError, match=message):
        dated(tmp_path, *cells)


def test_bad_workbooks_and_parquet_files(tmp_path):
    book = openpyxl.load_workbook(
        path := as_workbook(tmp_path / "a", [["seen", "y"], ["soon", "0"]])
    )
    with pytest.raises(InputError, match=r"a\.xlsx, line 4, column 'seen'"):
        read(path, DATED, "required")
    book.copy_worksheet(book["Patients"])
    book.save(path)
    with pytest.raises(InputError, match="hide all but one"):
        read(path, DATED, "required")
    for name in ("b.xlsx", "b.parquet"):
        (tmp_path / name).write_text("seen,y")
        with pytest.raises(InputError, match="is no readable"):
            read(tmp_path / name, DATED, "required")


def test_an_export_with_identifiers_dates_a_leak_and_another_encoding(command, tmp_path):
    for seed, name in enumerate("abc"):
        header, *rows = examples.table_rows(seed)
        table = [["Patient ID", "note", "seen", "drug", *header]]
        for n, row in enumerate(rows):
            seen, drug = (
                date(2020, 1, 1) + timedelta(9 * n),
                f"{n + 1}.5" if row[-1] == "yes" else "",
            )
            table.append([f"={name}{n}", f"größer als {seed} {n}", seen.isoformat(), drug, *row])
        path = examples.write_csv(tmp_path / f"{name}.csv", table)
        path.write_bytes(path.read_text("utf-8").encode("cp1252"))
    init = ["init", "--site", "a.csv", "--site", "b.csv", "--site", "c.csv", "--label", "outcome"]
    assert "--encoding" in command(*init)[2]
    assert (
        "'drug' is left out: it gives the label away" in command(*init, "--encoding", "cp1252")[1]
    )
    study = Study.load("study.toml", {"rounds": 2})
    assert list(study["data.columns"]) == ["seen", "age", "dose", "ward"]
    (tmp_path / "b.csv").write_bytes((tmp_path / "b.csv").read_text("cp1252").encode("utf-16"))
    assert study.replace({"sites.b.encoding": "utf-16"}).digest == study.digest
    examples.run(study, tmp_path / "run", {"sites.b.encoding": "utf-16"})
    assert command("predict", "run", "a.csv", "--out", "p.csv", "--encoding", "cp1252")[0] == 0
    assert [row[0] for row in rows_of(tmp_path / "p.csv")[:3]] == ["id", "'=a0", "'=a1"]
    examples.write_csv(tmp_path / "narrow.csv", examples.table_rows(0))
    status, _, err = command("predict", "run", "narrow.csv", "--out", "q.csv")
    assert (status, "no column 'seen'" in err, (tmp_path / "q.csv").exists()) == (2, True, False)


def test_init_keeps_a_few_comments_out_of_the_study_and_counts_missing_labels(command, tmp_path):
    for seed, name in enumerate("abc"):
        header, *rows = examples.table_rows(seed)
        table = [["comment", *header], *(["", *row] for row in rows)]
        table[1][0], table[2][0] = "Late.", f"Seen at home, in flat {seed}."
        if name == "b":
            table[3][-1], table[7][-1] = "NA", ""
        examples.write_csv(tmp_path / f"{name}.csv", table)
    sites = ["--site", "a.csv", "--site", "b.csv", "--site", "c.csv"]
    said = command("init", *sites, "--label", "outcome")[1]
    assert "'comment' is left out" in said
    assert "'b.csv' has no label in 2 of its rows" in said
    assert "at home" not in (tmp_path / "study.toml").read_text()
    status, _, err = command("simulate", "study.toml", "--out", "run")
    assert (status, "2 rows have no outcome, and are left out" in err) == (0, True)


IMAGES = Data(kind="images", classes=["cat", "dog"], image_size=16)
GREY = np.random.default_rng(0).integers(0, 256, (12, 20), np.uint8)


def test_an_image_reads_alike_however_it_is_stored(tmp_path):
    (folder := tmp_path / "site" / " Cat").mkdir(parents=True)
    upright, exif = Image.fromarray(GREY), Image.Exif()
    exif[274] = 6  # to be turned clockwise when shown
    upright.save(folder / "1.png")
    upright.convert("RGB").save(folder / "2.TIF")
    upright.convert("RGBA").save(folder / "3.png")
    Image.fromarray(GREY.astype(np.uint16) * 257).save(folder / "4.png")
    Image.fromarray(GREY.astype(np.uint16) * 257).save(folder / "5.tiff")
    upright.transpose(Image.Transpose.ROTATE_90).save(folder / "6.png", exif=exif)
    for stray in (".DS_Store", "._1.png", "Thumbs.db"):
        (folder / stray).write_bytes(b"clutter")
    rows = read(tmp_path / "site", IMAGES, "required")
    assert rows.y.tolist() == [0] * 6
    assert all(np.array_equal(image, rows.x[0]) for image in rows.x)


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("cat/2.jpg", lambda path: path.write_bytes(b"noise"), "is damaged"),
        (
            "cat/2.png",
            lambda path: path.write_bytes(path.with_name("1.png").read_bytes()[:99]),
            "is damaged",
        ),
        ("cat/2.png", lambda path: Image.new("1", (9000, 9000)).save(path), "has over 64,000,000"),
        (
            "cow/2.png",
            lambda path: Image.fromarray(GREY).save(path),
            "is in no folder of the classes",
        ),
        ("2.png", lambda path: Image.fromarray(GREY).save(path), "is in no folder of the classes"),
    ],
)
def test_a_bad_image_is_named(tmp_path, name, make, message):
    for folder in ("cat", "cow"):
        (tmp_path / folder).mkdir()
    Image.fromarray(GREY).save(tmp_path / "cat/1.png")
    make(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} {message}") as caught:
        read(tmp_path, IMAGES, "required")
    assert name not in caught.value.discreet


@pytest.mark.slow
def test_from_folders_to_predictions_and_a_program_that_needs_only_torch(
    command, tmp_path, monkeypatch
):
    for seed, site in enumerate(["a", "b", "c", "target"]):
        arrays = examples.bars(
            seed, (10 + seed, 16), seed % 2, classes=(0, 1, 2)[: 3 - (seed == 2)]
        )
        for number, (image, label) in enumerate(zip(arrays["x"], arrays["y"], strict=True)):
            name = ["flat", "upright", "block"][label]
            folder = tmp_path / site / ("" if site == "target" else name.upper() if seed else name)
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{number:02}.{'jpg' if number % 2 else 'png'}")
    assert (
        command("init", "--site", "a/", "--site", "b", "--site", "c", "--target", "target")[0] == 0
    )
    study = Study.load("study.toml", {"rounds": 5, "training.batch_size": 12})
    in_memory = examples.run(study, tmp_path / "run")
    monkeypatch.setattr(spill, "IN_MEMORY", 100)
    assert examples.run(study, tmp_path / "from disk") == in_memory
    examples.run(study, tmp_path / "private", {"privacy.epsilon": 3, "rounds": 1})

    assert command("predict", "run", "target", "--out", "p.csv")[0] == 0
    header, *rows = rows_of(tmp_path / "p.csv")
    assert (header[2:], rows[1][0]) == (["p_block", "p_flat", "p_upright"], "01.jpg")
    truth = [["flat", "upright", "block"][label] for label in arrays["y"]]
    assert np.mean([row[1] == name for row, name in zip(rows, truth, strict=True)]) > 0.8

    assert command("export", "run", "--out", "model.pt2")[0] == 0
    np.save("x.npy", load_model("run").read("target"))
    script = """
import json, sys, numpy, torch
sys.modules["secure_fed"] = None
notes = {"secure-fed.json": ""}
model = torch.export.load("model.pt2", extra_files=notes).module()
classes, x = json.loads(notes["secure-fed.json"])["classes"], torch.from_numpy(numpy.load("x.npy"))
print(*(classes[best] for part in (x[:1], x[1:]) for best in model(part).argmax(1)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        r[1] for r in rows
    ]
