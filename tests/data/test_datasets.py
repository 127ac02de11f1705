"""Datasets as PyTorch's users write them."""

import numpy as np
import pytest
import torch
from opacus.layers import DPGRU
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from secure_fed import InputError, SecureFedError, Study, load_model, simulate
from secure_fed.data.datasets import read_dataset
from secure_fed.data.rows import Rows
from secure_fed.study.keys.data_keys import Data

SHADES = {"covid": 10, "flu": 20, "normal": 30, "unlabelled": 40}
X = torch.ones(2)


def folder(root, *names, **options):
    for name in names:
        (root / name).mkdir(parents=True)
        Image.new("L", (4, 4), SHADES[name]).save(root / name / "1.png")
    return ImageFolder(root, **options)


def called(dataset, classes, labels="required"):
    """What each shade's image is called."""
    rows = Rows.join(read_dataset(dataset, "it", Data(kind="images", classes=classes), labels))
    return {int(x[0, 0, 0]): [*classes, None][y] for x, y in zip(rows.x, rows.y, strict=True)}


@pytest.mark.parametrize("classes", [["normal", "covid"], ["covid", "flu", "normal"]])
@pytest.mark.parametrize("transform", [None, torch.tensor])
def test_an_image_folders_own_order_is_honoured(tmp_path, classes, transform):
    dataset = folder(tmp_path, "covid", "normal", target_transform=transform)
    assert called(dataset, classes) == {10: "covid", 30: "normal"}


def test_so_is_that_of_each_one_within_another(tmp_path):
    both = ConcatDataset([folder(tmp_path / "a", "covid", "flu"), folder(tmp_path / "b", "normal")])
    assert called(Subset(both, [2, 1]), ["normal", "flu", "covid"]) == {30: "normal", 20: "flu"}


def test_numbers_that_the_user_has_changed_are_places_in_the_study(tmp_path):
    dataset = folder(tmp_path, "covid", "normal", target_transform=lambda number: 1 - number)
    assert called(dataset, ["normal", "covid"]) == {10: "covid", 30: "normal"}


def test_folders_with_other_names(tmp_path, caplog):
    dataset = folder(tmp_path / "a", "covid", "normal")
    assert called(dataset, ["ill", "well"]) == {10: "ill", 30: "well"}
    assert "'covid', 'normal' are taken, in order, as 'ill', 'well'" in caplog.text
    with pytest.raises(InputError, match="item 0 has the label 'covid'"):
        called(dataset, ["normal", "ill"])
    target = folder(tmp_path / "t", "unlabelled")
    assert called(target, ["ill", "well"], "optional") == {40: None}
    with pytest.raises(InputError, match="make the names agree"):
        called(target, ["ill", "well"])


def test_a_wrapper_that_may_swap_the_classes_is_warned_of(tmp_path, caplog):
    class Wrapper(Dataset):
        def __init__(self):
            self.inner = folder(tmp_path, "covid", "normal")

        def __getitem__(self, place):
            return self.inner[place]

    called(Wrapper(), ["normal", "covid"])
    assert "numbers its classes 'covid', 'normal'" in caplog.text


def tensors(items, **keys):
    data = Data(kind="tensors", shape=[2], classes=["a", "b", "c"], **keys)
    return Rows.join(read_dataset(items, "it", data, "required"))


@pytest.mark.parametrize(
    "item",
    [
        *((X, y) for y in (1, 1.0, True, "B", b"b", np.array([1]), np.float32(1), np.array(["b"]))),
        *((X, torch.tensor(y)) for y in (1, [1.0], [[1]], [0.0, 1.0, 0.0])),
        (np.ones(2, ">f4")[::-1], 1, "more"),
        {"image": X, "label": 1, "path": "1.png"},
        {"pixel_values": X, "labels": torch.tensor(1)},
        {"ecg": X, "target": "b"},
    ],
)
def test_an_item_in_any_usual_form(item):
    rows = tensors([item])
    assert (rows.x.tolist(), rows.y.tolist()) == ([[1, 1]], [1])


@pytest.mark.parametrize("label", [0.5, np.nan, [1, 1, 0], [0.2, 0.8, 0], [0, 1], 3, None])
def test_what_is_no_label(label):
    with pytest.raises(InputError, match="item 0 has the label"):
        tensors([(X, label)])


def test_a_dictionarys_keys_may_be_named():
    items = [{"ecg": X, "eeg": 2 * X, "rhythm": 2}]
    with pytest.raises(InputError, match=r"name the input's in data\.image"):
        tensors(items)
    rows = tensors(items, image="eeg", label="rhythm")
    assert (rows.x.tolist(), rows.y.tolist()) == ([[2, 2]], [2])


def test_a_data_loader_is_refused():
    with pytest.raises(InputError, match=r"is a DataLoader.*give its dataset"):
        tensors(DataLoader([(X, 1)]))


def test_a_datasets_images_pass_through_the_window():
    ct = np.arange(256, dtype=np.int16).reshape(16, 16) - 100
    items = [ct, torch.from_numpy(ct).float()[None], ct[..., None], Image.fromarray(np.int32(ct))]
    data = Data(kind="images", classes=["a", "b"], image_size=16, channels=1, window=[-100, 155])
    rows = Rows.join(read_dataset(items, "it", data, "ignored"))
    assert rows.x.reshape(4, -1).tolist() == [list(range(256))] * 4


def codes(high=20):
    y = torch.arange(40) % 2
    return TensorDataset(high - 1 - torch.randint(10, (40, 3)) - 10 * y[:, None], y)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.rnn = nn.Embedding(20, 4), DPGRU(4, 4, batch_first=True)

    def forward(self, x):
        return self.rnn(self.codes(x))[0][:, -1]


def trained(out, network, high=20, **keys):
    torch.manual_seed(0)
    study = {
        "data": {"kind": "tensors", "shape": [3], "classes": ["a", "b"]},
        "sites": {name: {"dataset": codes(high), "rows": 40} for name in "abc"},
        "target": {"dataset": codes()},
        "model": {"extractor": network},
    }
    return simulate(Study(study | keys), out, progress=False)


def test_an_embedding_learns_from_codes_and_is_exported(tmp_path, command):
    def network():
        return nn.Sequential(nn.Embedding(20, 8), nn.Flatten())

    run = trained(tmp_path / "run", network, rounds=4, training={"batch_size": 4})
    assert run.metrics["accuracy"] > 0.9
    assert command("export", "run", "--out", "model.pt2")[0] == 0
    x, exported = codes().tensors[0].float(), torch.export.load("model.pt2").module()
    assert torch.allclose(exported(x), load_model("run")(x))
    with pytest.raises(SecureFedError, match="a code that the network's Embedding"):
        trained(tmp_path / "other", network, high=21, rounds=1)


def test_an_embedding_and_opacuss_recurrent_layer_train_under_dp(tmp_path, caplog):
    trained(tmp_path, Recurrent, rounds=1, method="fedavg", privacy={"epsilon": 8})
    assert "zero" not in caplog.text  # no row failed
    assert load_model(tmp_path)(codes().tensors[0]).isfinite().all()
