"""TIFF, PNG, JPEG and WebP files read as their standards say. tifffile writes the TIFF files."""

from itertools import product

import numpy as np
import pytest
import tifffile
from PIL import Image

from secure_fed import InputError
from secure_fed.data.datasets import read_dataset
from secure_fed.data.read import read
from secure_fed.study.keys.data_keys import Data
from tests.data.pictures import ALPHA, COLOUR, GREY, assert_shows, shown, twelve_bit_jpeg

UPRIGHT = {  # TIFF 6.0, section 8: where the stored first row and first column belong
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a),
}
PALETTE = np.random.default_rng(1).integers(256, size=(3, 256), dtype="u2")
WHITE, RGB = {"photometric": "miniswhite"}, {"photometric": "rgb"}


def on_white(values):
    return np.atleast_3d(values) * ALPHA[..., None] / 255 + 255 - ALPHA[..., None]


KINDS = {  # the stored values, their type, tifffile's options, the window, and what is shown
    "1 bit": (GREY > 127, "?", {"photometric": "minisblack"}, None, 255 * (GREY > 127)),
    "1 bit, white is zero": (GREY > 127, "?", WHITE, None, 255 * (GREY <= 127)),
    "8 bits": (GREY, "u1", {}, None, GREY),
    "8 bits, white is zero": (255 - GREY, "u1", WHITE, None, GREY),
    "8 bits, signed": (GREY - 128, "i1", {}, (-128, 127), GREY),
    "16 bits": (GREY * 257, "u2", {}, None, GREY),
    "16 bits, white is zero": (65_535 - GREY * 257, "u2", WHITE, None, GREY),
    "16 bits, signed": (GREY * 4 - 500, "i2", {}, (-500, 520), GREY),
    "16 bits, signed, white is zero": (520 - GREY * 4, "i2", WHITE, (-500, 520), GREY),
    "32 bits": (GREY * 2**24, "u4", {}, (0, 255 * 2**24), GREY),
    "32 bits, signed": (GREY * 1000 - 5, "i4", {}, (-5, 254_995), GREY),
    "float": (GREY / 255, "f4", {}, (0, 1), GREY),
    "float, white is zero": (1 - GREY / 255, "f4", WHITE, (0, 1), GREY),
    "double": (GREY / 255, "f8", {}, (0, 1), GREY),
    "palette": (GREY, "u1", {"colormap": PALETTE * 257}, None, PALETTE.T[GREY]),
    "palette of 8 bits": (GREY, "u1", {"colormap": PALETTE}, None, PALETTE.T[GREY]),
    "RGB": (COLOUR, "u1", RGB, None, COLOUR),
    "RGB, 16 bits": (COLOUR * 257, "u2", RGB, None, COLOUR),
    "RGBA": (np.dstack([COLOUR, ALPHA]), "u1", RGB | {"extrasamples": [2]}, None, on_white(COLOUR)),
    "grey and alpha": (np.dstack([GREY, ALPHA]), "u1", {"extrasamples": [2]}, None, on_white(GREY)),
    "CMYK": (np.dstack([255 - COLOUR, 0 * GREY]), "u1", {"photometric": "separated"}, None, COLOUR),
    "YCbCr": (
        np.dstack([GREY, 0 * GREY + 128, 0 * GREY + 128]),
        "u1",
        {"photometric": "ycbcr", "subsampling": (1, 1)},
        None,
        GREY,
    ),
}
LAYOUTS = [{}, {"rowsperstrip": 4}, {"tile": (16, 16)}, {"compression": "zlib"}]


@pytest.mark.parametrize("kind", KINDS)
def test_a_tiff_is_upright_in_every_orientation_byte_order_and_layout(tmp_path, kind):
    values, dtype, options, window, expected = KINDS[kind]
    for orientation, order, layout in product(UPRIGHT, "<>", LAYOUTS):
        more = {"byteorder": order, "extratags": [(274, "H", 1, orientation)]}
        tifffile.imwrite(tmp_path / "1.tif", values.astype(dtype), **options | layout | more)
        within = 1 if kind in ("RGBA", "grey and alpha") else 0
        assert_shows(tmp_path / "1.tif", UPRIGHT[orientation](expected), window, within)


@pytest.mark.parametrize(("dtype", "factor"), [("u1", 1), ("u2", 257)])
def test_a_tiffs_colours_may_lie_in_separate_planes(tmp_path, dtype, factor):
    planes = np.moveaxis(COLOUR * factor, 2, 0).astype(dtype)
    for order, layout in product("<>", LAYOUTS):
        options = RGB | layout | {"byteorder": order, "planarconfig": "separate"}
        tifffile.imwrite(tmp_path / "1.tif", planes, **options)
        assert_shows(tmp_path / "1.tif", COLOUR)


@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize(
    ("suffix", "values", "options"),
    [
        ("png", np.uint8(GREY), {}),
        ("png", np.uint16(GREY * 257), {}),
        ("jpg", np.uint8(GREY), {"quality": 100}),
        ("webp", np.uint8(GREY), {"lossless": True}),
    ],
)
def test_exif_turns_the_other_formats(tmp_path, orientation, suffix, values, options):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(values).save(tmp_path / f"1.{suffix}", exif=exif, **options)
    expected = UPRIGHT[orientation](GREY)
    assert_shows(tmp_path / f"1.{suffix}", expected, within=2 * (suffix == "jpg"))


def test_a_rotated_tiff_that_a_dataset_opens_reads_as_the_file_does(tmp_path):
    tifffile.imwrite(tmp_path / "1.tif", np.uint8(GREY), extratags=[(274, "H", 1, 6)])
    Image.fromarray(np.uint8(np.rot90(GREY, -1))).save(tmp_path / "2.png")
    data = Data(kind="images", classes=["a", "b"])
    with Image.open(tmp_path / "1.tif") as image:
        (rows,) = read_dataset([image, image], "it", data, "ignored")
    assert rows.x.tolist() == [read(tmp_path, data, "ignored").x[1].tolist()] * 2


@pytest.mark.parametrize("thumbnail_first", [False, True])
def test_a_thumbnail_is_no_second_page(tmp_path, thumbnail_first):
    pages = [(GREY, 0), (GREY[::2, ::2], 1)]
    with tifffile.TiffWriter(tmp_path / "1.tif") as file:
        for values, kind in pages[:: -1 if thumbnail_first else 1]:
            file.write(np.uint8(values), subfiletype=kind)
    assert_shows(tmp_path / "1.tif", GREY)


def test_a_cameras_preview_is_no_second_frame(tmp_path):
    photo, preview = Image.fromarray(np.uint8(GREY)), Image.new("L", (4, 2))
    photo.save(tmp_path / "1.jpg", "MPO", save_all=True, append_images=[preview], quality=100)
    assert_shows(tmp_path / "1.jpg", GREY, within=2)


def test_a_jpeg_in_printers_inks(tmp_path):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "1.jfif")
    assert_shows(tmp_path / "1.jfif", np.full((8, 8, 3), (255, 0, 0)), within=2)


def animated(path):
    first, second = (Image.fromarray(np.uint8(values)) for values in (GREY, ALPHA))
    first.save(path, save_all=True, append_images=[second])


def grey_planes(path):
    options = {"photometric": "minisblack", "planarconfig": "separate", "compression": "zlib"}
    tifffile.imwrite(path, np.uint8([GREY, ALPHA]), **options)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("1.tif", animated, "has several pages"),
        ("1.png", animated, "has several frames"),
        ("1.webp", animated, "has several frames"),
        ("1.tif", grey_planes, "has several planes"),
        ("1.tif", lambda p: tifffile.imwrite(p, np.float32(COLOUR), **RGB), ".* kind of TIFF"),
        ("1.tif", lambda p: tifffile.imwrite(p, np.uint32(GREY)), r".*set data\.window"),
        ("1.jpg", lambda p: p.write_bytes(twelve_bit_jpeg()), "is a JPEG of more than 8 bits"),
        ("1.jpg", lambda p: p.write_bytes(b"\xff\xd8\xff\xe0"), "is damaged"),
    ],
)
def test_what_would_lose_pixels_is_refused(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} {message}"):
        shown(tmp_path / name)


@pytest.mark.parametrize("name", ["2.HEIC", "2.nii.gz", "2.gif"])
def test_a_site_does_not_lose_the_images_of_a_format_that_is_not_read(tmp_path, name):
    (tmp_path / "a").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "a/1.png")
    (tmp_path / "a" / name).write_bytes(b"pixels")
    with pytest.raises(InputError, match=f"a/{name} is an image in a format that cannot be read"):
        read(tmp_path, Data(kind="images", classes=["a", "b"]), "required")
