"""Folders of made-up images with masks: a bright block, and perhaps a dark one."""

import numpy as np
from PIL import Image

from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study

SITES = "a", "b", "c"
PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0]


def drawn(seed, size=(20, 28), classes=2):
    rng, mask = np.random.default_rng(seed), np.zeros(size, np.uint8)
    height, width = size[0] // 2, size[1] // 4
    for number in range(1, classes):
        top, left = rng.integers(1, height), rng.integers(1, width) + (number - 1) * 2 * width
        mask[top : top + height, left : left + width] = number
    image = np.array([120, 220, 30])[mask] + rng.integers(-15, 15, size)
    return image.astype(np.uint8), mask


def with_palette(mask, palette=PALETTE):
    image = Image.fromarray(mask)
    image.putpalette(palette)
    return image


def write_party(folder, save=Image.fromarray, count=12, name="{}".format, **options):
    for number in range(count):
        image, mask = drawn([number, *folder.name.encode()], **options)
        for part, picture in (("images", Image.fromarray(image)), ("masks", save(mask))):
            (path := folder / part / f"{name(number)}.png").parent.mkdir(
                parents=True, exist_ok=True
            )
            picture.save(path)
    return folder


def write_parties(folder, **options):
    for name in (*SITES, "target"):
        write_party(folder / name, **options)


def drafted(folder, **options):
    sites, out = [folder / name for name in SITES], folder / "study.toml"
    draft_study(sites, folder / "target", None, out, task="segmentation", force=True, **options)
    return Study.load(out)
