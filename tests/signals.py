"""Made-up windows of signals, of a slow or a fast rhythm, and the files that hold them."""

import numpy as np

from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study

CLASSES = np.array(["normal", "abnormal"])


def windows(seed, count=40, channels=3, steps=48):
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 2
    phase = rng.uniform(0, 7, (count, channels, 1))
    x = np.sin(phase + np.arange(steps) * (0.3 + 0.6 * y)[:, None, None])
    x = x + rng.normal(0, 0.2, x.shape) + np.arange(channels)[:, None]
    return {"x": x.astype(np.float32), "y": CLASSES[y]}


def write_parties(folder, change=lambda arrays, number: arrays, **sizes):
    """Three sites and then the target. `change` may alter each party's arrays."""
    paths = [folder / f"{name}.npz" for name in ("a", "b", "c", "target")]
    for number, path in enumerate(paths):
        np.savez(path, **change(windows(number, **sizes), number))
    return paths


def drafted(paths, **options):
    """The study that `init` drafts, and its remarks as one text."""
    out = paths[0].parent / "study.toml"
    remarks = draft_study(paths[:-1], paths[-1], None, out, force=True, **options)
    return Study.load(out), "\n".join(remarks)
