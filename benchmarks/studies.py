"""The real data sets as studies, with the defaults that `init` drafts."""

import os
import tarfile
from pathlib import Path

import numpy as np

from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.data.read import read
from secure_fed.study.keys.data_keys import Data

DATA = Path(os.environ.get("SECURE_FED_DATA", Path(__file__).parents[2] / "shared" / "data"))
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
DIGITS = ("mnist", "mnistm", "svhn", "usps", "chars74k_fonts")
OFFICE = ("amazon", "caltech", "dslr", "webcam")
PACS = ("art_painting", "cartoon", "photo")
BLOOD = ("bccd", "cellavision", "jtsc")
ARCHIVES = {"office_caltech10.tar": OFFICE, "pacs.tar": PACS, "blood_cells.tar": BLOOD}


def drafted(folder, sites, target, label=None, epsilon=None):
    draft_study(sites, target, label, folder / "study.toml", epsilon=epsilon, force=True)
    return Study.load(folder / "study.toml")


def heart_study(folder, target, epsilon=None):
    sites = [DATA / "heart" / f"{name}.csv" for name in HOSPITALS if name != target]
    return drafted(folder, sites, DATA / "heart" / f"{target}.csv", "disease", epsilon)


def digit_set(name, rows=None):
    """A random `rows` of the training part, and the whole test part."""
    with np.load(DATA / "digits" / f"{name}.npz") as whole:
        arrays = dict(whole)
    kept = np.random.default_rng(0).permutation(len(arrays["y_train"]))[:rows]
    return arrays | {key: arrays[key][kept] for key in ("x_train", "y_train")}


def digits_study(folder, target, rows=2000):
    folder.mkdir(parents=True, exist_ok=True)
    for name in DIGITS:
        np.savez(folder / f"{name}.npz", **digit_set(name, rows))
    sites = [folder / f"{name}.npz" for name in DIGITS if name != target]
    return drafted(folder, sites, folder / f"{target}.npz")


def photographs(folder, target):
    """The folders of the other domains of the target's data set, and its own."""
    file, domains = next(each for each in ARCHIVES.items() if target in each[1])
    if not (folder / target).exists():
        with tarfile.open(DATA / file) as archive:
            archive.extractall(folder, filter="data")
    return [folder / name for name in domains if name != target], folder / target


def photograph_arrays(folder, name, pixels):
    """A domain, as an `.npz` holds it. The product's reader decodes it once, into `folder`."""
    if not (path := folder / f"{name}.npz").exists():
        own = photographs(folder, name)[1]
        classes = sorted(each.name for each in own.iterdir())
        rows = read(own, Data(kind="images", classes=classes, image_size=pixels), "required")
        np.savez(path, x=rows.x.transpose(0, 2, 3, 1), y=rows.y)
    with np.load(path) as arrays:
        return dict(arrays)


def office_study(folder, target):
    study = drafted(folder, *photographs(folder, target))
    return study.replace({"model.name": "resnet18", "rounds": 8})


def made_up_study(folder, sites, *, images=False, columns=3):
    """For measuring the machinery: its accuracy means nothing. Returns the study's file."""
    rng = np.random.default_rng(0)
    paths = [
        folder / f"site{number:02}.{'npz' if images else 'csv'}" for number in range(sites + 1)
    ]
    for path in paths:
        y = rng.integers(2, size=32 if images else 100)
        if images:
            np.savez(path, x=rng.integers(256, size=(len(y), 32, 32, 3), dtype=np.uint8), y=y)
        else:
            table = np.column_stack([rng.normal(y[:, None], 1, (len(y), columns)), y])
            header = ",".join([*(f"x{number}" for number in range(columns)), "label"])
            np.savetxt(path, table, "%.3f", ",", header=header, comments="")
    draft_study(paths[:-1], paths[-1], None, folder / "study.toml")
    return folder / "study.toml"
