"""A mask gives the same classes however it was saved, or is refused by its file."""

import numpy as np
import pytest
import torch
from PIL import Image

from secure_fed import InputError
from secure_fed.data.datasets import read_dataset
from secure_fed.data.masks import StoredMask
from secure_fed.data.pixels import ImageError
from secure_fed.data.read import read
from secure_fed.data.resizing import resized_mask
from secure_fed.data.rows import Rows
from secure_fed.study.keys.data_keys import Data
from tests.segmentation.folders import (
    drafted,
    drawn,
    with_palette,
    write_parties,
    write_party,
)

grey = Image.fromarray


def data_of(classes=2, **keys):
    names = list("bfgh"[:classes])
    return Data(kind="images", task="segmentation", classes=names, image_size=16, **keys)


def in_colour(mask):
    return with_palette(mask).convert("RGB")


def on_glass(mask):
    return grey(np.stack([0 * mask, 255 * mask], -1))


TWO_CLASSES = {
    "0 and 1": (".png", grey),
    "0 and 255": (".png", lambda m: grey(255 * m)),
    "one bit": (".png", lambda m: grey(m > 0)),
    "16 bits": (".png", lambda m: grey(m.astype(np.uint16))),
    "floats": (".tif", lambda m: grey(m.astype(np.float32))),
    "grey as RGB": (".bmp", lambda m: grey(255 * m).convert("RGB")),
    "a palette": (".png", with_palette),
    "white first": (".png", lambda m: with_palette(1 - m, [255] * 3 + [0] * 3)),
    "a blank palette": (".png", lambda m: with_palette(m, [0] * 6)),
    "GIF": (".gif", lambda m: grey(255 * m)),
    "JPEG": (".jpg", lambda m: grey(255 * m).convert("RGB")),
    "transparent": (".png", on_glass),
}


@pytest.mark.parametrize("values", [None, [[0], [255]]])
@pytest.mark.parametrize("way", TWO_CLASSES)
def test_two_classes_however_they_are_saved(tmp_path, way, values):
    (suffix, save), mask = TWO_CLASSES[way], drawn(0)[1]
    save(mask).save(path := tmp_path / f"mask{suffix}")
    assert np.array_equal(StoredMask.open(path).classes(data_of(mask_values=values)), mask)


def test_smoothed_edges_are_cut_at_half_but_flat_greys_are_not():
    mask = drawn(0, (64, 64))[1]
    smooth = grey(255 * mask).rotate(20, Image.Resampling.BILINEAR)
    assert np.array_equal(StoredMask.of(smooth).classes(data_of()), np.array(smooth) > 127)
    objects = np.kron(np.arange(0, 256, 16, dtype=np.uint8).reshape(4, 4), np.ones((8, 8), "u1"))
    with pytest.raises(ImageError, match="has the value 16"):
        StoredMask.of(objects).classes(data_of())


def test_a_shrunken_pixel_takes_the_class_that_covers_most_of_it():
    mask = np.zeros((64, 64), np.int8)
    mask[:32], mask[:, 48:], mask[42, 10] = 2, -1, 1
    expected = np.zeros((16, 16), np.int8)
    expected[:8], expected[:, 12:] = 2, -1
    assert np.array_equal(resized_mask(mask, 16), expected)


THREE_CLASSES = {
    "numbers": (grey, [[0], [1], [2]]),
    "greys": (lambda m: grey(np.array([0, 128, 255], "u1")[m]), [[0], [128], [255]]),
    "a palette": (with_palette, [[0], [1, "#800000"], [2, "#008000"]]),
    "colours": (in_colour, [[0], ["#008000"], ["#800000"]]),
    "on white": (lambda m: grey(np.array([255, 0, 128], "u1")[m]), [[255], [0], [128]]),
}


@pytest.mark.parametrize("way", THREE_CLASSES)
def test_init_finds_several_classes(tmp_path, way):
    save, values = THREE_CLASSES[way]
    write_parties(tmp_path, save=save, classes=3, count=4)
    data = drafted(tmp_path).compiled.plan.data
    assert (data.mask_values, data.classes[0]) == (values, "background")
    mask = drawn(0, classes=3)[1]
    expected = np.array([0, 2, 1])[mask] if way == "colours" else mask
    assert np.array_equal(StoredMask.of(save(mask)).classes(data), expected)


def test_sites_that_save_one_class_differently_get_one_class(tmp_path):
    ways = {"a": grey, "b": lambda m: grey(255 * m), "c": in_colour, "target": with_palette}
    for name, save in ways.items():
        write_party(tmp_path / name, save, count=4)
    data = drafted(tmp_path).compiled.plan.data
    assert data.classes == ["background", "foreground"]
    for name in ways:
        plain = write_party(tmp_path / "plain" / name, count=4)
        assert np.array_equal(
            read(tmp_path / name, data, "required").y, read(plain, data, "required").y
        )


def test_255_beside_numbered_classes_is_no_label(tmp_path):
    def save(mask):
        mask[0] = 255
        return grey(mask)

    write_parties(tmp_path, save=save, classes=3, count=4, size=(16, 16))
    data = drafted(tmp_path).compiled.plan.data
    assert (data.mask_values, data.mask_ignored) == ([[0], [1], [2]], [255])
    y = read(tmp_path / "a", data, "required").y
    assert (y[:, 0].max(), y[:, 1:].min()) == (-1, 0)


def test_sites_that_number_their_classes_apart_are_refused(tmp_path):
    write_parties(tmp_path, classes=3, count=4)
    write_party(tmp_path / "c", THREE_CLASSES["greys"][0], classes=3, count=4)
    with pytest.raises(InputError, match=r"c marks its masks with 128, 255, and the other sites"):
        drafted(tmp_path)


def with_a_seven(path):
    mask = np.array(Image.open(path))
    mask[:2, :2] = 7
    grey(mask).save(path)


FAULTS = {
    "no mask": (lambda p: p.unlink(), r"b/images/3\.png has no mask of the same stem"),
    "another size": (
        lambda p: Image.open(p).resize((14, 10)).save(p),
        r"b/masks/3\.png is 14 × 10 pixels, and its image is 28 × 20",
    ),
    "an unknown value": (with_a_seven, r"b/masks/3\.png has the value 7"),
    "damaged": (lambda p: p.write_bytes(p.read_bytes()[:50]), r"b/masks/3\.png is damaged"),
    "two masks": (lambda p: Image.open(p).save(p.with_suffix(".bmp")), "has several masks"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_refused_by_its_file_in_init_and_in_a_run(tmp_path, fault):
    write_parties(tmp_path, count=4)
    data, (spoil, message) = drafted(tmp_path).compiled.plan.data, FAULTS[fault]
    spoil(tmp_path / "b/masks/3.png")
    with pytest.raises(InputError, match=message):
        drafted(tmp_path)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "b", data, "required")


def test_a_target_needs_no_masks_and_no_folder_of_images(tmp_path):
    folder = write_party(tmp_path / "target", count=3)
    (folder / "masks/1.png").unlink()
    rows = read(folder, data_of(), "optional")
    assert (len(rows), len(rows.labelled())) == (3, 2)
    flat = read(folder / "images", data_of(), "optional")
    assert (np.array_equal(flat.x, rows.x), len(flat.labelled())) == (True, 0)


def test_folders_within_images_are_patients(tmp_path):
    write_parties(tmp_path, count=6, name=lambda n: f"p{n // 2}/slice{n % 2}")
    plan = drafted(tmp_path).compiled.plan
    rows = read(tmp_path / "a", plan.data, "required")
    assert (plan.unit, np.unique_counts(rows.patients).counts.tolist()) == ("patient", [2] * 3)


def test_arrays_and_datasets_give_what_a_folder_does(tmp_path):
    expected = read(write_party(tmp_path / "a", count=3), data_of(), "required")
    pairs = [drawn([number, *b"a"]) for number in range(3)]
    np.savez(tmp_path / "a.npz", x=[x for x, _ in pairs], y=[y > 0 for _, y in pairs])
    items = [{"image": grey(x), "mask": torch.tensor(y)[None].float()} for x, y in pairs]
    for rows in (
        read(tmp_path / "a.npz", data_of(), "required"),
        *(Rows.join(read_dataset(each, "it", data_of(), "required")) for each in (pairs, items)),
    ):
        assert rows.digest() == expected.digest()
    with pytest.raises(InputError, match="item 0's mask is 20 × 28 pixels"):
        list(read_dataset([(x, y.T) for x, y in pairs], "it", data_of(), "required"))


@pytest.mark.parametrize(("width", "size", "crop"), [(2, 256, 64), (60, 96, None)])
def test_init_keeps_thin_structures_and_shrinks_thick_ones(tmp_path, width, size, crop):
    stripes = np.tile((np.arange(256) % 128 >= 128 - width).astype(np.uint8), (256, 1))
    write_parties(tmp_path, save=lambda _: grey(stripes), count=2, size=(256, 256))
    plan = drafted(tmp_path).compiled.plan
    assert (plan.data.image_size, plan.training.crop) == (size, crop)
