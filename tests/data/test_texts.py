"""Reading and drafting text: long, empty and awkward texts, and no word in any message."""

import shutil

import pyarrow
import pyarrow.parquet
import pytest

from secure_fed import InputError, Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.data.read import read
from secure_fed.storage import sha256_of
from tests import texts
from tests.examples import write_csv


def study_of(**model):
    sites = {name: {"rows": 60} for name in "abc"}
    return Study({"data": texts.data_keys(), "sites": sites, "model": texts.model_keys(**model)})


@pytest.fixture
def data():
    return study_of().compiled.plan.data


def words_of(row):
    return [texts.VOCABULARY[number] for number in row.tolist() if number >= 0]


def notes(tmp_path, *given, header=("note", "state")):
    return write_csv(tmp_path / "notes.csv", [header, *([text, "ill"] for text in given)])


@pytest.mark.parametrize("middle", [30, 40_000])  # the second is past the csv module's own limit
def test_a_long_text_keeps_both_its_ends_and_the_site_is_told(data, tmp_path, caplog, middle):
    fits = " ".join(["walnut"] * (texts.TOKENS - 2))
    rows = read(notes(tmp_path, f"rosy {'quince ' * middle}queasy", fits), data, "required")
    assert words_of(rows.x[0]) == ["[CLS]", "rosy", *["quince"] * 20, "queasy", "[SEP]"]
    assert words_of(rows.x[1]) == ["[CLS]", *fits.split(), "[SEP]"]
    assert "1 of 2 texts have over 24 tokens" in caplog.text
    assert any("1 of 2 texts" in line for line, _ in rows.account())


def test_an_empty_text_is_not_trained_on_but_keeps_its_place_in_predictions(data, tmp_path, caplog):
    path = notes(tmp_path, "", "rosy", " \t", "NA", "queasy")
    assert [words_of(row)[1] for row in read(path, data, "required").x] == ["rosy", "queasy"]
    assert "3 rows have no text, and are left out" in caplog.text
    alone = write_csv(tmp_path / "alone.csv", [["note"], [""], ["rosy"], ["NA"], [""], ["queasy"]])
    for each in (path, alone):
        found = [words_of(row)[1] for row in read(each, data, "ignored", "test").x]
        assert found == ["[SEP]", "rosy", "[SEP]", "[SEP]", "queasy"]
    with pytest.raises(InputError, match=r"notes.csv, column 'note' has no text in any row"):
        read(notes(tmp_path, "", " "), data, "required")


def test_a_text_is_only_text_whatever_it_looks_like(data, tmp_path):
    awkward = ["rosy, quince\r\nwalnut, yonder\nqueasy", "rosy [SEP] [PAD]", "Total: 12 walnut"]
    numbered = [f"{number} rosy" for number in range(12)]
    rows = read(notes(tmp_path, *awkward, *numbered), data, "required")
    assert words_of(rows.x[0])[1:-1] == ["rosy", ",", "quince", "walnut", ",", "yonder", "queasy"]
    assert words_of(rows.x[1]) == ["[CLS]", "rosy", *["[UNK]"] * 6, "[SEP]"]
    assert len(rows) == 15


def test_another_format_gives_the_same_rows(data, tmp_path):
    header, *rows = texts.note_rows(0)
    table = pyarrow.table(dict(zip(header, zip(*rows, strict=True), strict=True)))
    pyarrow.parquet.write_table(table, tmp_path / "notes.parquet")
    plain = write_csv(tmp_path / "notes.csv", [header, *rows])
    found = [read(path, data, "required").digest() for path in (plain, tmp_path / "notes.parquet")]
    assert found[0] == found[1]


FAULTS = {
    "no header": lambda rows: rows[1:],
    "swapped columns": lambda rows: [rows[0], *(row[::-1] for row in rows[1:])],
    "one swapped row": lambda rows: [*rows, rows[1][::-1]],
    "a cell too many": lambda rows: [*rows, ["rosy", "quince", "ill"]],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_no_refusal_quotes_a_text(data, tmp_path, fault):
    *sites, target = texts.write_notes(tmp_path)
    write_csv(sites[0], FAULTS[fault](texts.note_rows(0)))
    for attempt in (
        lambda: read(sites[0], data, "required"),
        lambda: draft_study(sites, target, "state", tmp_path / "study.toml", text="note"),
    ):
        with pytest.raises(InputError, match=r"a\.csv") as refusal:
            attempt()
        assert not texts.words_in(str(refusal.value).encode())


def test_init_finds_the_text_the_label_and_the_patient(tmp_path):
    for seed, name in enumerate("abc"):
        _, *rows = texts.note_rows(seed)
        rows = [[f"{name}{number // 3:03}", *row] for number, row in enumerate(rows)]
        write_csv(tmp_path / f"{name}.csv", [["patient_id", "note", "state"], *rows])
    sites, out = [tmp_path / f"{name}.csv" for name in "abc"], tmp_path / "study.toml"
    remarks = draft_study(sites, None, None, out)
    study = Study.load(out)
    found = [study[f"data.{key}"] for key in ("kind", "text", "label", "patient")]
    assert found == ["text", "note", "state", "patient_id"]
    assert (study["model.name"], study["model.freeze"], study["sites.a.rows"]) == (
        "e5-small",
        "all",
        20,
    )
    assert "'note' holds free text" in remarks[0]
    assert not texts.words_in(out.read_bytes() + " ".join(remarks).encode())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.text": "state"}, "is also the label"),
        ({"data.columns": {"age": {"range": [0, 1]}}}, "data.columns is not for text"),
        ({"model": {"name": "cnn"}}, "cnn does not fit text"),
        ({"model": {"name": "encoder"}}, "init --text COLUMN --encoder"),
        ({"model.freeze": "none"}, "set model.lora_rank"),
        ({"model.freeze": "all", "model.lora_rank": 2}, "remove model.freeze"),
        ({"data": {"kind": "tensors", "shape": [4], "classes": ["a", "b"]}}, "is for text"),
        ({"model.encoder.architecture": "gpt2"}, "model.encoder.architecture is 'gpt2'"),
    ],
)
def test_keys_that_do_not_fit_text_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        study_of().replace(keys)


def test_a_tokenizer_that_fails_on_a_word_does_not_stop_the_site(tmp_path, caplog):
    folder = shutil.copytree(texts.tiny_encoder(), tmp_path / "encoder")
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace('"unk_token": "[UNK]"', '"unk_token": "absent"'))
    study = study_of(weights=folder).replace({"model.encoder.tokenizer_sha256": sha256_of(file)})
    rows = read(notes(tmp_path, "rosy", "rosy unheard"), study.compiled.plan.data, "required")
    assert list(map(words_of, rows.x)) == [["[CLS]", "rosy", "[SEP]"], []]
    assert "the tokenizer failed on 1 texts" in caplog.text


def test_a_tokenizer_that_is_not_the_pinned_one_is_refused(tmp_path):
    folder = shutil.copytree(texts.tiny_encoder(), tmp_path / "encoder")
    study, file = study_of(weights=folder), folder / "tokenizer.json"
    assert study.digest == study_of().digest  # the folder is each party's own
    file.write_text(file.read_text().replace("rosy", "rosier"))
    with pytest.raises(InputError, match=r"tokenizer.json has the SHA-256 .* the study pins"):
        read(notes(tmp_path, "rosy"), study.compiled.plan.data, "required")
