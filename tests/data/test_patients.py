"""`data.patient`: each of a site's rows knows its patient."""

import pytest
import torch
from PIL import Image

from secure_fed import InputError
from secure_fed.data import rows as rows_module
from secure_fed.data.datasets import read_dataset
from secure_fed.data.read import read
from secure_fed.data.rows import Rows
from secure_fed.study.keys.data_keys import Column, Data

VISITS = Data(
    kind="table", label="y", classes=["0", "1"], patient="who", columns={"x": Column(range=[0, 9])}
)


def visits(tmp_path, text, *arguments):
    (tmp_path / "site.csv").write_text(text)
    return read(tmp_path / "site.csv", VISITS, *arguments or ["required"])


def test_a_patients_number_depends_on_the_identifier_alone(tmp_path):
    first = visits(tmp_path, "who,x,y\nP1,1,0\n7,2,1\n p1 ,3,1\n7.0,4,0\n").patients.tolist()
    assert first[:2] == first[2:]
    assert first[0] != first[1]
    assert visits(tmp_path, "x,y,who\n9,1,new\n9,1,7\n").patients[1] == first[1]


def test_patients_follow_their_rows(monkeypatch):
    monkeypatch.setattr(rows_module, "_BYTES_AT_A_TIME", 8)
    rows = Rows(torch.arange(9.0)[:, None], torch.arange(9) % 3 - 1, patients=torch.arange(9))
    for part in (rows.labelled(), rows.take(torch.tensor([8, 2])), Rows.join([rows, rows])):
        assert part.patients.tolist() == part.x[:, 0].tolist()
    assert rows.digest() != Rows(rows.x, rows.y, patients=torch.zeros(9).long()).digest()


@pytest.mark.parametrize("cell", ["", "NA"])
def test_a_row_with_no_patient_is_refused(tmp_path, cell):
    with pytest.raises(InputError, match=r"line 3, column 'who'.*names no patient; fill it in"):
        visits(tmp_path, f"who,x,y\nP1,1,0\n{cell},2,1\n")


@pytest.mark.parametrize("use", [("ignored", "test"), ("optional", "train"), ("required", "test")])
def test_only_a_site_needs_the_column(tmp_path, use):
    assert visits(tmp_path, "x,y\n1,0\n", *use).patients is None


@pytest.mark.parametrize(("level", "layout"), [(2, "{label}/{who}"), (1, "{who}/{label}")])
def test_a_folder_level_gives_the_patient(tmp_path, level, layout):
    for number, (label, who) in enumerate([("a", "p"), ("b", "p"), ("b", "q")]):
        (folder := tmp_path / layout.format(label=label, who=who)).mkdir(parents=True)
        Image.new("L", (4, 4)).save(folder / f"{number}.png")
    data = Data(kind="images", classes=["a", "b"], patient=level)
    rows = read(tmp_path, data, "required")
    assert rows.y.tolist() == [0, 1, 1]
    assert rows.patients[0] == rows.patients[1] != rows.patients[2]
    Image.new("L", (4, 4)).save(tmp_path / "stray.png")
    with pytest.raises(InputError, match=r"stray\.png is in no"):
        read(tmp_path, data, "required")


def test_a_key_of_dictionary_samples_gives_the_patient():
    data = Data(kind="tensors", shape=[1], classes=["a", "b"], patient="case")
    items = [{"x": [0.0], "y": 0, "case": case} for case in (torch.tensor(5), "5", 6)]
    patients = Rows.join(read_dataset(items, "it", data, "required")).patients
    assert patients[0] == patients[1] != patients[2]
    with pytest.raises(InputError, match="item 3 names no patient"):
        list(read_dataset([*items, ([0.0], 0)], "it", data, "required"))
