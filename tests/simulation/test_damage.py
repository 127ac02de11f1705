"""A party whose files are damaged, or whose data has changed, stops and changes nothing."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from secure_fed import InputError, Study
from secure_fed.coordinator.monitor import Monitor
from tests import examples
from tests.forgery import edit

KEYS = {"privacy.epsilon": 3, "rounds": 4}
FILES = [
    "sites/b/ledger.sqlite",
    "coordinator/checkpoint.safetensors",
    "coordinator/transcript.sqlite",
]
DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "half": lambda path: os.truncate(path, path.stat().st_size // 2),
    "a few bytes short": lambda path: os.truncate(path, path.stat().st_size - 9),
    "a page short": lambda path: os.truncate(path, max(0, path.stat().st_size - 4096)),
}


class StopAfterRound(Monitor):
    def round_finished(self, record):
        self.stop_requested = True


def one_more_round(study, out):
    with pytest.raises(KeyboardInterrupt):
        examples.run(study, out, monitor=StopAfterRound(), resume=True)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    study = examples.table_study(folder).replace(KEYS)
    one_more_round(study, folder / "run")
    shutil.copytree(folder / "run", folder / "earlier")
    one_more_round(study, folder / "run")
    one_more_round(study, folder / "run")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def resume(folder):
    paths = {"sites.b.path": folder / "b.csv", "target.path": folder / "target.csv"}
    study = Study.load(folder / "study.toml", KEYS | paths | {"copa.confidence": 0.6})
    return examples.run(study, folder / "run", resume=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def check_stops(folder, file, cause):
    before = contents(folder)
    with pytest.raises(InputError, match=f"{Path(file).name}.*{cause}"):
        resume(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", [*FILES, "simulation-keys.json"])
def test_a_damaged_file_is_named_with_the_way_back(folder, file, damage):
    DAMAGE[damage](folder / "run" / file)
    check_stops(folder, file, "restore")


@pytest.mark.parametrize("file", FILES)
def test_one_file_from_an_older_backup_is_noticed(folder, original, file):
    shutil.copy(folder / "earlier" / file, folder / "run" / file)
    check_stops(folder, file, "(older|cut short).*restore")
    shutil.copy(original / "run" / file, folder / "run" / file)
    assert resume(folder)


@pytest.mark.parametrize(
    "script",
    [
        "DELETE FROM state",
        "DELETE FROM memory",
        "DELETE FROM entries WHERE seq = (SELECT max(seq) FROM entries)",
        "UPDATE memory SET sealed = zeroblob(length(sealed))",
        "UPDATE state SET progress = CAST(replace(progress, '[1,2,3]', '[1,2]') AS BLOB)",
    ],
)
def test_a_site_does_not_go_on_with_a_part_of_its_store(folder, script):
    edit(folder / "run" / FILES[0], script)
    check_stops(folder, FILES[0], "restore")


@pytest.mark.parametrize("file", ["b.csv", "target.csv"])
@pytest.mark.parametrize("change", ["label", "value", "row"])
def test_changed_data_is_refused_on_resume(folder, file, change):
    header, first, *rest = examples.table_rows(9 if file == "target.csv" else 1)
    changed = {
        "label": [[*first[:3], "no" if first[3] == "yes" else "yes"]],
        "value": [["51.5", *first[1:]]],
        "row": [],
    }
    examples.write_csv(folder / file, [header, *changed[change], *rest])
    check_stops(folder, file, "has changed since this run began")


def test_the_same_data_saved_anew_is_no_change(folder):
    (folder / "b.csv").write_text((folder / "b.csv").read_text().replace(",", ";") + "\n\n")
    assert resume(folder)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.01 * torch.rand(3), y


def test_a_dataset_with_random_transforms_resumes_unless_its_labels_change(tmp_path, caplog):
    x, y = torch.randn(20, 3), torch.arange(20) % 2
    sites = {name: {"dataset": Jittered(x, y), "rows": 20} for name in "abc"}
    data = {"kind": "tensors", "shape": [3], "classes": ["no", "yes"]}
    study = Study({"method": "fedavg", "rounds": 4, "sites": sites, "data": data})
    one_more_round(study, tmp_path / "run")
    one_more_round(study, tmp_path / "run")
    assert "gives other rows than when this run began" in caplog.text
    y[0] = 1
    with pytest.raises(InputError, match="has changed since"):
        examples.run(study, tmp_path / "run", resume=True)
