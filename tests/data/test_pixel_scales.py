"""The pixel scale is settled once, by `init`, and every party then reads a value alike."""

import numpy as np
import pydicom
import pytest
import torch
from PIL import Image

from secure_fed import InputError, Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.data.datasets import read_dataset
from secure_fed.data.read import read
from secure_fed.study.keys.data_keys import Data

LEVELS = np.stack([np.roll(np.arange(256), n).reshape(16, 16) for n in range(24)])
LABELS = np.arange(24) % 2
SCALES = {
    "unit": LEVELS / 255,
    "signed unit": np.float32(LEVELS / 127.5 - 1),
    "float bytes": np.float32(LEVELS),
    "integer bytes": np.int64(LEVELS),
    "bytes in 16": np.uint16(LEVELS),
    "12 in 16": np.uint16(LEVELS * 16),
    "words": np.uint16(LEVELS * 257),
    "mask": np.int32(LEVELS > 99),
}


def keys(window=None):
    return Data(kind="images", classes=["0", "1"], image_size=16, channels=1, window=window)


def as_archive(path, x):
    np.savez(path.with_suffix(".npz"), x=x, y=LABELS[: len(x)])
    return path.with_suffix(".npz")


def as_folder(path, x, bits=None, **tags):
    for n, values in enumerate(x):
        (path / str(n % 2)).mkdir(parents=True, exist_ok=True)
        if bits is None:
            Image.fromarray(values).save(path / f"{n % 2}/{n:02}.tif")
            continue
        file = pydicom.Dataset()
        file.SOPClassUID = pydicom.uid.CTImageStorage
        file.set_pixel_data(values, "MONOCHROME2", bits)
        file.update(tags)
        file.save_as(path / f"{n % 2}/{n:02}.dcm", enforce_file_format=True)
    return path


def drafted(sites, target=None, **options):
    """The study's `[data]`, and the notes that `init` prints."""
    out = sites[0].parent / "study.toml"
    notes = draft_study(sites, target, None, out, force=True, **options)
    return Study.load(out).compiled.settings.data, "\n".join(notes)


def archives(folder, *arrays):
    return [as_archive(folder / name, x) for name, x in zip("abct", arrays, strict=False)]


def levels(path, data, **options):
    return read(path, data, "required", **options).x[:, 0]


@pytest.mark.parametrize(
    ("scale", "window"),
    [
        ("unit", [0, 1]),
        ("signed unit", [-1, 1]),
        ("float bytes", [0, 255]),
        ("integer bytes", [0, 255]),
        ("bytes in 16", [0, 255]),
        ("words", [0, 65_535]),
    ],
)
def test_init_prints_an_arrays_scale_and_writes_it(tmp_path, scale, window):
    sites = archives(tmp_path, SCALES[scale], SCALES[scale], np.uint8(LEVELS))
    data, notes = drafted(sites)
    assert data.window == window
    assert f"black at {window[0]} to white at {window[1]}" in notes
    for site in sites:
        assert np.array_equal(levels(site, data, private=True), LEVELS)


@pytest.mark.parametrize("scale", ["unit", "integer bytes", "words"])
def test_with_no_window_the_type_alone_gives_the_scale(tmp_path, scale):
    x = SCALES[scale]
    for private in (False, True):
        assert np.array_equal(
            levels(as_archive(tmp_path / "a", x), keys(), private=private), LEVELS
        )


def test_an_image_reads_the_same_whatever_else_its_file_holds(tmp_path):
    bright = np.maximum(SCALES["signed unit"], 0.25)
    alone, beside = archives(tmp_path, bright, np.stack([bright[0], SCALES["signed unit"][0]]))
    assert np.array_equal(levels(alone, keys([-1, 1]))[0], levels(beside, keys([-1, 1]))[0])


@pytest.mark.parametrize(
    ("scale", "window"),
    [
        *((scale, None) for scale in ("signed unit", "float bytes", "bytes in 16", "12 in 16")),
        ("mask", None),
        ("unit", [0, 255]),
        ("unit", [-1, 1]),
        ("unit", [-160, 240]),
        ("signed unit", [0, 1]),
        ("float bytes", [0, 1]),
        ("12 in 16", [0, 255]),
    ],
)
def test_a_scale_that_is_not_the_studys_is_refused(tmp_path, scale, window):
    with pytest.raises(InputError, match=r"a\.npz.*data\.window"):
        levels(as_archive(tmp_path / "a", SCALES[scale]), keys(window))
    with pytest.raises(InputError, match=r"data\.window"):
        list(read_dataset(list(SCALES[scale]), "it", keys(window), "ignored"))


def test_12_bits_in_16_bit_files_need_a_window(tmp_path):
    folder = as_folder(tmp_path / "a", SCALES["12 in 16"][:1])
    with pytest.raises(InputError, match=r"sliver.*set data\.window"):
        levels(folder, keys())
    assert np.array_equal(levels(folder, keys([0, 4080])), LEVELS[:1])


def test_a_clinical_window_may_clip_most_pixels(tmp_path):
    hounsfield = np.int16(LEVELS * 16 - 1024)
    expected = np.rint(np.interp(hounsfield, [0, 85], [0, 255]))
    assert np.array_equal(levels(as_archive(tmp_path / "a", hounsfield), keys([0, 85])), expected)


@pytest.mark.parametrize("odd", [0, 3])
@pytest.mark.parametrize(
    "scales",
    [
        ("unit", "float bytes"),
        ("float bytes", "unit"),
        ("unit", "signed unit"),
        ("bytes in 16", "words"),
        ("12 in 16", "words"),
    ],
)
def test_init_refuses_parties_on_different_scales(tmp_path, scales, odd):
    *sites, target = archives(tmp_path, *(SCALES[scales[n != odd]] for n in range(4)))
    with pytest.raises(InputError, match=rf"{'abct'[odd]}\.npz.*data\.window.*--window"):
        drafted(sites, target)


def test_init_refuses_a_target_in_other_units_than_the_sites_files(tmp_path):
    sites = [as_folder(tmp_path / name, np.float32(LEVELS / 100)) for name in "abc"]
    with pytest.raises(InputError, match=r"no one data\.window"):
        drafted(sites, as_folder(tmp_path / "t", SCALES["12 in 16"]))


def test_the_window_that_the_user_gives_settles_it(tmp_path, command):
    sites = archives(tmp_path, SCALES["words"] // 10, SCALES["words"], SCALES["words"])
    arguments = ["init", *(part for site in sites for part in ("--site", str(site)))]
    assert command(*arguments)[0] == 2
    assert command(*arguments, "--window", "9", "-9")[0] == 2
    assert command(*arguments, "--window", "-160", "60000")[0] == 0
    assert Study.load("study.toml")["data.window"] == [-160, 60_000]


def test_scanners_of_different_depths_are_each_shown_over_their_own(tmp_path):
    dim = LEVELS // 3
    sites = [
        as_folder(tmp_path / name, np.uint16(np.rint(dim * (2**bits - 1) / 255)), bits)
        for name, bits in zip("abc", (10, 12, 14), strict=True)
    ]
    data, notes = drafted(sites)
    assert (data.window, "type's whole range" in notes) == (None, True)
    for site in sites:
        assert np.array_equal(levels(site, data)[0], dim[0])


def test_padding_and_one_odd_image_do_not_widen_the_window(tmp_path):
    x = np.int16(LEVELS + 100)
    x[:, :2], x[5, 4:] = -2000, 9000
    sites = [as_folder(tmp_path / name, x, 16, PixelPaddingValue=-2000) for name in "abc"]
    assert drafted(sites)[0].window == [110, 360]


def test_a_study_cannot_let_each_file_choose_its_scale(tmp_path):
    data = {"kind": "images", "classes": ["0", "1"], "pixel_rules": {"array_windows": [[0, 1]]}}
    sites = {name: {"dataset": [(torch.zeros(1, 4, 4), 0)], "rows": 10} for name in "abc"}
    with pytest.raises(InputError, match=r"data\.pixel_rules"):
        Study({"method": "fedavg", "data": data, "sites": sites})


def test_a_slight_overshoot_does_not_halve_the_contrast(tmp_path):
    sites = archives(tmp_path, SCALES["unit"] - 0.02, SCALES["unit"], SCALES["unit"])
    data, _ = drafted(sites)
    assert all(np.ptp(levels(site, data)) > 200 for site in sites)
