"""Small made-up studies that can be learnt in a round or two."""

import csv

import numpy as np
from safetensors.numpy import load_file, save

from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.coordinator.monitor import Monitor
from secure_fed.runtime.assembly import coordinator_half
from secure_fed.simulation.simulation import Simulation

METHODS = ("fedavg", "copa-dg", "copa", "gala")


def table_rows(seed, count=80):
    rng = np.random.default_rng(seed)
    rows = [["age", "dose", "ward", "outcome"]]
    for _ in range(count):
        ill = rng.random() < 0.5
        age = round(rng.normal(45 + 20 * ill + seed, 8))
        dose = "" if rng.random() < 0.1 else f"{rng.normal(2 + ill, 0.7):.2f}"
        rows.append([str(age), dose, rng.choice(["east", "west", "north"]), "yes" if ill else "no"])
    return rows


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def table_study(folder, sites=4):
    paths = [write_csv(folder / f"{chr(97 + n)}.csv", table_rows(n)) for n in range(sites)]
    target = write_csv(folder / "target.csv", table_rows(9))
    draft_study(paths, target, "outcome", folder / "study.toml")
    return load_table_study(folder)


def load_table_study(folder):
    return Study.load(folder / "study.toml", {"rounds": 3, "copa.confidence": 0.6})


def bars(seed, size, colour, classes=(0, 1, 2), count=36):
    """A flat bar, an upright bar, or a block, on noise."""
    rng = np.random.default_rng(seed)
    height, width = size
    x, y = rng.integers(0, 60, (count, height, width), np.uint8), rng.choice(classes, count)
    rows, columns = slice(height // 3, 2 * height // 3), slice(width // 3, 2 * width // 3)
    for image, label in zip(x, y, strict=True):
        image[slice(None) if label == 1 else rows, slice(None) if label == 0 else columns] = 230
    return {"x": np.stack([x, x // 2, x], axis=-1) if colour else x, "y": y}


def image_study(folder):
    """The sites differ in size and colour, and the last lacks a class."""
    files = {
        "a": bars(0, (16, 16), False),
        "b": bars(1, (12, 9), True),
        "c": bars(2, (8, 8), False),
        "d": bars(3, (16, 15), True, classes=(0, 1)),
        "target": bars(4, (14, 14), True),
    }
    for name, arrays in files.items():
        np.savez(folder / f"{name}.npz", **arrays)
    *sites, target = (folder / f"{name}.npz" for name in files)
    draft_study(sites, target, None, folder / "study.toml")
    keys = {"rounds": 2, "training.batch_size": 12, "copa.confidence": 0.5}
    return Study.load(folder / "study.toml", keys)


def first_model(plan):
    """The model of a run's first broadcast."""
    return coordinator_half(plan, None).model


def run(study, out, keys=None, *, tap=None, monitor=None, resume=False):
    """A run without its report. Returns the bytes of its model's tensors."""
    Simulation(study.replace(keys or {}), out, resume=resume).run(monitor or Monitor(), tap)
    return save(load_file(out / "model.safetensors"))
