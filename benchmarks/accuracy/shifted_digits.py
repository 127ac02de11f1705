"""Shifted-17: many sources, made from eight real digit sets by fixed shifts.

Each source is 500 images of one set under one shift. No image is in two sources, and the
target's own set gives none.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torchvision.transforms.v2 import functional as vision

from benchmarks.studies import digit_set
from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study

# Largest first: the first three that are not the target give three sources each, the rest two.
SETS = ("mnist", "usps", "mnistm", "svhn", "chars74k_fonts", "optdigits", "mfeat", "semeion")
SOURCES, ROWS, SIDE = 17, 500, 32
SHUFFLED = (2, 7, 11, 16)  # four sources, each in a pod of its own


def _colour(x, generator):
    ink, paper = torch.rand(2, len(x), 3, 1, 1, generator=generator) * 0.5
    return torch.lerp(paper, ink + 0.5, x)


def _background(x, generator):
    blotches = torch.rand(len(x), 3, 5, 5, generator=generator)
    return (x - 0.7 * F.interpolate(blotches, SIDE, mode="bicubic")).abs()


# Each takes colour images in [0, 1].
SHIFTS = {
    "plain": lambda x, generator: x,
    "colour": _colour,
    "noise": lambda x, generator: x + 0.2 * torch.randn(x.shape, generator=generator),
    "blur": lambda x, generator: vision.gaussian_blur(x, [7, 7], [1.5, 1.5]),
    "scale": lambda x, generator: F.pad(vision.resize(x, [20, 20]), [6] * 4, mode="replicate"),
    "background": _background,
}


def sources_for(target):
    """(set, shift, the slice of that set's shuffled training part) for each source."""
    sets, shifts = [name for name in SETS if name != target], list(SHIFTS)
    for number in range(SOURCES):
        turn, which = divmod(number, len(sets))
        yield sets[which], shifts[number % len(shifts)], slice(turn * ROWS, (turn + 1) * ROWS)


def shifted_study(folder, target, shuffled=(), sources=SOURCES, target_rows=2000):
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for number, (name, shift, part) in enumerate(list(sources_for(target))[:sources]):
        arrays, generator = digit_set(name), torch.Generator().manual_seed(number)
        x, y = torch.from_numpy(arrays["x_train"][part]) / 255, arrays["y_train"][part]
        x = x[:, None].expand(-1, 3, -1, -1) if x.ndim == 3 else x.permute(0, 3, 1, 2)
        x = SHIFTS[shift](vision.resize(x, [SIDE, SIDE]), generator)
        if number in shuffled:
            y = np.random.default_rng(number).permutation(y)
        paths.append(folder / f"{number:02}-{name}-{shift}.npz")
        np.savez(paths[-1], x=(x.clamp(0, 1) * 255).round().byte().numpy(), y=y)
    np.savez(folder / f"{target}.npz", **digit_set(target, target_rows))
    draft_study(paths, folder / f"{target}.npz", None, folder / "study.toml")
    return Study.load(folder / "study.toml")
