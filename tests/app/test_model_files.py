"""A model file may come from a stranger, so the code that it names runs only if it is allowed."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from secure_fed import InputError, Study, load_model, plugins
from secure_fed.learning.tensor_files import pack
from tests import examples

DATA = {"kind": "tensors", "shape": [5], "classes": ["no", "yes"]}
WEIGHTS = {
    "extractor.1.weight": torch.ones(7, 5),
    "extractor.1.bias": torch.ones(7),
    "head.weight": torch.ones(2, 7),
    "head.bias": torch.ones(2),
}


def network():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(5, 7))


@pytest.fixture
def model_file(tmp_path):
    def write(extractor="lab-net", **data):
        notes = {"data": DATA | data, "model": {"name": "custom", "extractor": extractor}}
        (path := tmp_path / "model.safetensors").write_bytes(pack(WEIGHTS, {"format": 1} | notes))
        return path

    return write


@pytest.mark.parametrize("allowed", [(), ["lab-files"], "lab-network"], ids=str)
def test_an_extractor_is_imported_only_if_its_own_name_is_allowed(lab, model_file, allowed):
    with pytest.raises(InputError, match=r"--plugin lab-net, or load_model\(plugins=\['lab-net'"):
        load_model(model_file(), plugins=allowed)
    assert not lab.imported
    assert load_model(model_file(), plugins=["lab-net"])(torch.zeros(1, 5)).tolist() == [[8, 8]]
    assert lab.imported
    with pytest.raises(InputError, match="--plugin lab-net"):  # it was allowed for one call
        load_model(model_file())


def test_a_given_extractor_takes_the_named_ones_place(lab, model_file):
    assert load_model(model_file(), extractor=network).classes == ("no", "yes")
    assert not lab.imported


@pytest.mark.parametrize("given", ["rows.csv", Path("rows.csv"), TensorDataset(torch.zeros(1, 5))])
def test_a_file_or_a_dataset_given_as_a_batch_is_pointed_to_read(model_file, given):
    model = load_model(model_file(), extractor=network)
    with pytest.raises(InputError, match=rf"not {type(given).__name__}; .*model\.read"):
        model(given)


def test_a_reader_is_imported_only_if_it_is_allowed(lab, model_file):
    path = model_file(reader="lab-files")
    model = load_model(path, extractor=network)
    assert model.read([torch.zeros(5)]).shape == (1, 5)
    with pytest.raises(InputError, match=r"'lab-files' as data\.reader.*--plugin lab-files"):
        model.read(path)
    assert not lab.imported
    assert load_model(path, extractor=network, plugins=["lab-files"]).read(path).shape == (3, 5)


def test_predict_and_export_need_the_flag(command, lab, model_file, tmp_path):
    path = model_file(reader="lab-files")
    predict, export = ("predict", path, path, "--out", "p.csv"), ("export", path, "--out", "m.pt2")
    for arguments in (predict, export):
        status, _, err = command(*arguments)
        assert (status, len(err.splitlines()), "--plugin lab-net" in err) == (2, 1, True)
    assert not lab.imported
    assert "--plugin lab-files" in command(*predict, "--plugin", "lab-net")[2]
    assert not (tmp_path / "p.csv").exists()
    assert command(*predict, "--plugin", "lab-net", "--plugin", "lab-files")[0] == 0
    assert command(*export, "--plugin", "lab-net")[0] == 0


def test_a_program_loads_the_model_that_it_trained(lab, table_study, tmp_path):
    keys = {"model.extractor": "lab-net", "method": "fedavg", "rounds": 1}
    examples.run(table_study, tmp_path / "run", keys)
    assert load_model(tmp_path / "run").classes == ("no", "yes")
    assert not plugins.is_allowed("lab-net", "data.reader", ())
    lab.forget()
    Study.load(tmp_path / "study.toml", keys)  # to read a study is not to allow its code
    with pytest.raises(InputError, match="--plugin lab-net"):
        load_model(tmp_path / "run")


def test_the_shipped_reader_is_always_allowed(lab, model_file):
    path = model_file(reader="digit-five")
    with pytest.raises(InputError, match="not one of Digit-Five's"):
        load_model(path, extractor=network).read(path.with_name("installed"))


@pytest.mark.parametrize("name", ["lab_code:network", "python:lab_code.network"])
def test_a_modules_path_is_never_imported(lab, model_file, name):
    with pytest.raises(InputError, match="entry point"):
        load_model(model_file(name), plugins=[name])
    assert not lab.imported


@pytest.mark.parametrize("notes", [{}, {"data": DATA, "model": 1}, {"data": [], "model": {}}])
def test_notes_that_describe_no_model(tmp_path, notes):
    (tmp_path / "model.safetensors").write_bytes(pack(WEIGHTS, {"format": 1} | notes))
    with pytest.raises(InputError, match="does not hold a whole model"):
        load_model(tmp_path)
