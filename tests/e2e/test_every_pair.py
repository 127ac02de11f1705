"""Every method on every kind of data, through `init`, `simulate`, `predict` and `export`."""

import csv
import itertools
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from secure_fed import load_model
from secure_fed.learning.tensor_files import pack
from secure_fed.methods import Method
from secure_fed.plan.registry import BUILT_IN, find_method
from tests import examples

PARTIES = "a", "b", "c", "target"


def table(name, seed, count=120):
    header, *rows = examples.table_rows(seed, count)
    months = np.random.default_rng(seed).integers(1, 40, len(rows))
    timed = ([*row, time] for row, time in zip(rows, months, strict=True))
    return examples.write_csv(Path(f"{name}.csv"), [[*header, "months"], *timed])


def large_table(name, seed):
    """Under DP, a regression refuses rows that are too few for its noise."""
    return table(name, seed, 2000)


def archive(name, seed):
    np.savez(f"{name}.npz", **examples.bars(seed, (16, 16), colour=True))
    return Path(f"{name}.npz")


def folder(name, seed):
    drawn = examples.bars(seed, (16, 16), colour=False)
    for number, (image, label) in enumerate(zip(drawn["x"], drawn["y"], strict=True)):
        (own := Path(name, ("flat", "upright", "block")[label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(own / f"{number}.png")
    return Path(name)


def list_of_images(name, seed):
    rows = [[path, path.parent.name] for path in sorted(folder(name, seed).glob("*/*.png"))]
    return examples.write_csv(Path(f"{name}.csv"), [["image", "outcome"], *rows])


KINDS = table, archive, folder, list_of_images
NETWORKS = [name for name in BUILT_IN if isinstance(find_method(name), Method)]
ANALYSES = [name for name in BUILT_IN if name not in (*NETWORKS, "analyses")]
QUICK = {
    ("fedsgd", table, None),
    ("centroids", table, 3),
    ("centroids", archive, 3),
    ("gala", folder, None),
    ("glm", table, None),
}
PAIRS = [
    pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow)
    for pair in (
        *itertools.product(NETWORKS, KINDS, (None, 3)),
        *itertools.product(ANALYSES, [table], [None]),
        *itertools.product(ANALYSES, [large_table], [8]),
    )
]


def init(command, method, kind, epsilon=None):
    """Returns the target's path, and what the command gave."""
    *sites, target = (kind(name, seed) for seed, name in enumerate(PARTIES))
    words = ["--method", method, *(word for site in sites for word in ("--site", site))]
    words += ["--target", target] * (method in NETWORKS) + ["--epsilon", epsilon] * bool(epsilon)
    words += ["--label", "outcome"] * (target.suffix == ".csv")
    return target, command("init", *words, *["--time", "months"] * (method == "cox"))


def local_paths(export):
    with zipfile.ZipFile(export) as file:
        content = b"".join(map(file.read, file.namelist()))
    folders = (Path(torch.__file__).parents[1], Path(examples.__file__).parents[1], Path.cwd())
    return re.findall(b"|".join(re.escape(bytes(each)) for each in folders), content)


@pytest.mark.parametrize(("method", "kind", "epsilon"), PAIRS)
def test_from_init_to_export(command, method, kind, epsilon):
    target, (status, _, error) = init(command, method, kind, epsilon)
    assert status == 0, error
    brief = ["--set", "rounds=2"] * (method in NETWORKS)
    status, _, error = command("simulate", "study.toml", "--out", "run", *brief)
    assert status == 0, error
    uses = ("predict", "run", target, "--out", "p.csv"), ("export", "run", "--out", "m.pt2")
    if method == "statistics":
        for status, _, error in itertools.starmap(command, uses):
            assert (status, "holds no model that predicts" in error) == (2, True)
        return
    assert [command(*use)[0] for use in uses] == [0, 0]

    model, program = load_model("run"), torch.export.load("m.pt2").module()
    x = model.read(target)
    written = [float(row[-1]) for row in [*csv.reader(Path("p.csv").read_text().splitlines())][1:]]
    assert written == pytest.approx(model.predict(x)[:, -1].tolist(), rel=1e-3, abs=1e-5)
    for rows in (x, x[:1]):
        torch.testing.assert_close(program(rows), model(rows))
    assert local_paths("m.pt2") == []


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("method", ANALYSES)
def test_an_analysis_of_images_is_refused_in_one_line(command, method, kind):
    status, _, error = init(command, method, kind)[1]
    assert (status, len(error.splitlines()), "table" in error) == (2, 1, True), error
    assert not Path("study.toml").exists()


def test_a_network_that_cannot_be_traced_is_refused_in_one_line(command, lab, monkeypatch):
    notes = {
        "format": 1,
        "data": {"kind": "tensors", "shape": [5], "classes": ["no", "yes"]},
        "model": {"name": "custom", "extractor": "lab-net"},
    }
    weights = {"extractor.1.weight": torch.ones(7, 5), "extractor.1.bias": torch.ones(7)}
    weights |= {"head.weight": torch.ones(2, 7), "head.bias": torch.ones(2)}
    Path("model.safetensors").write_bytes(pack(weights, notes))
    monkeypatch.setattr(torch.nn.Flatten, "forward", lambda _, x: x[: len(x)].view(len(x), -1))
    status, _, error = command("export", ".", "--out", "m.pt2", "--plugin", "lab-net")
    assert (status, len(error.splitlines()), "cannot trace" in error) == (2, 1, True), error
    assert not Path("m.pt2").exists()
