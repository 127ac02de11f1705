"""The real data sets as studies, with the defaults that `init` drafts."""

import os
from pathlib import Path

import numpy as np

from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study

DATA = Path(os.environ.get("SECURE_FED_DATA", Path(__file__).parents[2] / "shared" / "data"))
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
DIGITS = ("mnist", "mnistm", "svhn", "usps", "chars74k_fonts")


def heart_study(folder, target):
    sites = [DATA / "heart" / f"{name}.csv" for name in HOSPITALS if name != target]
    draft_study(sites, DATA / "heart" / f"{target}.csv", "disease", folder / "study.toml")
    return Study.load(folder / "study.toml")


def digits_study(folder, target, rows=2000):
    """A random `rows` of each training part, and the target's whole test part."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in DIGITS:
        with np.load(DATA / "digits" / f"{name}.npz") as whole:
            arrays = dict(whole)
        kept = np.random.default_rng(0).permutation(len(arrays["y_train"]))[:rows]
        arrays |= {key: arrays[key][kept] for key in ("x_train", "y_train")}
        np.savez(folder / f"{name}.npz", **arrays)
    sites = [folder / f"{name}.npz" for name in DIGITS if name != target]
    draft_study(sites, folder / f"{target}.npz", None, folder / "study.toml")
    return Study.load(folder / "study.toml")
