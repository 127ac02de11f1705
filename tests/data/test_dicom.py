"""DICOM files read as PS3.3 and PS3.5 say. They are written byte by byte, without pydicom."""

import io
import struct
import zlib

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.pixels.decoders.base import Decoder

from secure_fed import InputError
from tests.data.pictures import COLOUR, GREY, assert_shows, shown, twelve_bit_jpeg

IMPLICIT, EXPLICIT, BIG, DEFLATED = (f"1.2.840.10008.1.2{n}" for n in ("", ".1", ".2", ".1.99"))
JPEG, JPEG_2000 = "1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.90"
STORED, HIGH, PADDING, PADDING_LIMIT = 0x280101, 0x280102, 0x280120, 0x280121
TWELVE = np.rint(GREY * 4095 / 255).astype(int)
INVERSE, CT = {0x20500020: ("CS", "INVERSE")}, {0x80060: ("CS", "CT")}
RIM = np.pad(np.zeros((14, 30), bool), 2, constant_values=True)


def encoded(elements, syntax):
    """Each value is text, bytes, numbers, or the elements of a sequence's one item."""
    order, out = ">" if syntax == BIG else "<", b""
    for tag, (vr, value) in sorted(elements.items()):
        if vr == "SQ":
            item = encoded(value, syntax)
            value = struct.pack(f"{order}HHI", 0xFFFE, 0xE000, len(item)) + item
        elif not isinstance(value, str | bytes):
            types = {"US": "u2", "SS": "i2", "OW": "u2", "UL": "u4", "FL": "f4"}
            value = np.array(value).astype(order + types[vr]).tobytes()
        value = value.encode() if isinstance(value, str) else value
        value += (b" " if vr in ("CS", "DS", "IS", "LO") else b"\0") * (len(value) % 2)
        size = 0xFFFFFFFF if value.startswith(b"\xfe\xff\0\xe0\0\0\0\0") else len(value)
        out += struct.pack(f"{order}HH", tag >> 16, tag & 0xFFFF)
        if syntax == IMPLICIT:
            out += struct.pack("<I", size) + value
        else:
            form = "2xI" if vr in ("OB", "OW", "OF", "SQ") else "H"
            out += vr.encode() + struct.pack(order + form, size) + value
    return out


def write(path, values, tags=(), *, colours="MONOCHROME2", syntax=EXPLICIT, frame=None, start=0):
    """`start` leaves out the preamble (1), the mark too (2), and the meta information too (3)."""
    raw = values.astype(values.dtype.newbyteorder(">" if syntax == BIG else "<")).tobytes()
    pixels = {0x7FE00010: ("OW" if values.itemsize > 1 else "OB", raw)}
    if frame:
        frame += bytes(len(frame) % 2)
        items = (struct.pack("<HHI", 0xFFFE, 0xE000, len(part)) + part for part in (b"", frame))
        pixels = {0x7FE00010: ("OB", b"".join(items) + b"\xfe\xff\xdd\xe0\0\0\0\0")}
    elements = {
        0x80016: ("UI", "1.2.840.10008.5.1.4.1.1.7"),
        0x280002: ("US", np.atleast_3d(values).shape[2]),
        0x280004: ("CS", colours),
        0x280006: ("US", 0),
        0x280010: ("US", values.shape[0]),
        0x280011: ("US", values.shape[1]),
        0x280100: ("US", 8 * values.itemsize),
    }
    if values.dtype.kind == "f":
        elements[0x7FE00008] = ("OF", raw)
    else:
        elements |= bits(8 * values.itemsize) | pixels
        elements[0x280103] = ("US", int(values.dtype.kind == "i"))
    body = encoded(elements | dict(tags), syntax)
    meta = encoded({0x20010: ("UI", syntax)}, EXPLICIT)
    head = [bytes(128), b"DICM", encoded({0x20000: ("UL", len(meta))}, EXPLICIT) + meta]
    body = zlib.compress(body, wbits=-15) if syntax == DEFLATED else body
    path.write_bytes(b"".join(head[start:]) + body)
    return path


def bits(stored, high=None):
    return {STORED: ("US", stored), HIGH: ("US", stored - 1 if high is None else high)}


def rescale(slope, intercept):
    return {0x281052: ("DS", str(intercept)), 0x281053: ("DS", str(slope))}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "1.dcm"


@pytest.mark.parametrize("syntax", [IMPLICIT, EXPLICIT, BIG, DEFLATED])
@pytest.mark.parametrize(
    ("values", "tags", "window"),
    [
        (np.uint8(GREY), {}, (-160, 240)),
        (np.uint16(GREY), bits(8), (-160, 240)),
        (np.int8(GREY - 128), {}, (-128, 127)),
        (np.uint16(TWELVE), bits(12), None),
        (np.uint16(TWELVE + 0x8000), bits(12), None),  # an overlay in an unused bit
        (np.uint16(TWELVE << 4), bits(12, high=15), None),
        (np.uint16(TWELVE), bits(12, high=15), None),  # the high bit is given wrongly
        (np.int16((GREY - 100) & 0xFFF), bits(12), (-100, 155)),
        (np.uint32(TWELVE), bits(12), None),
        (np.uint32(GREY + 4 * 10**9), {}, (4 * 10**9, 4 * 10**9 + 255)),
        (np.uint32(GREY * 2**24), {}, (0, 255 * 2**24)),
        (np.int32(GREY * 1000 - 70_000), {}, (-70_000, 185_000)),
        (np.uint32(GREY * 1000), {0x3004000E: ("DS", "1e-4")}, (0, 25.5)),  # a dose, in gray
        (np.float32(GREY / 255), {}, (0, 1)),
        (np.uint16(GREY * 4 + 50), rescale(0.25, -112.5), (-100, 155)),
        (np.uint16(255 - GREY), rescale(-1, 155), (-100, 155)),
        (np.uint16(TWELVE), bits(12) | {0x281050: ("DS", "40"), 0x281051: ("DS", "9")}, None),
    ],
)
def test_grey_of_every_depth_and_sign(path, syntax, values, tags, window):
    assert_shows(write(path, values, tags, syntax=syntax), GREY, window)


def test_one_bit(path):
    packed = np.packbits(GREY > 127, bitorder="little").tobytes()
    tags = bits(1) | {0x280100: ("US", 1), 0x7FE00010: ("OB", packed)}
    assert_shows(write(path, np.uint8(GREY), tags), 255 * (GREY > 127))


@pytest.mark.parametrize("dtype", ["u4", "i4", "f4"])
def test_32_bits_need_a_window(path, dtype):
    with pytest.raises(InputError, match=r"set data\.window"):
        shown(write(path, TWELVE.astype(dtype)))


@pytest.mark.parametrize(
    ("colours", "shape"),
    [("MONOCHROME1", {}), ("MONOCHROME1", INVERSE), ("MONOCHROME2", INVERSE)],
)
@pytest.mark.parametrize(
    ("values", "tags", "window"),
    [
        (np.uint8(255 - GREY), {}, None),
        (np.uint16(4095 - TWELVE), bits(12), None),
        (np.uint16(3095 - GREY), bits(12) | rescale(1, 0), (1000, 1255)),
        (np.uint16(3095 - GREY), bits(12) | rescale(1.0001, 0), (1000, 1255)),
        (np.uint16(1179 - GREY), bits(12) | CT | rescale(1, -1024), (-100, 155)),
        (np.int16(155 - GREY), CT | rescale(1, 0), (-100, 155)),
        (np.float32(1 - GREY / 255), {}, (0, 1)),
    ],
)
def test_a_negative_is_inverted_once(path, colours, shape, values, tags, window):
    assert_shows(write(path, values, tags | shape, colours=colours), GREY, window)


@pytest.mark.parametrize("syntax", [IMPLICIT, EXPLICIT, BIG])
@pytest.mark.parametrize(
    ("dtype", "fill", "tags", "window"),
    [
        ("u2", 4095, bits(12) | {PADDING: ("US", 4095)}, (1000, 1255)),
        ("u2", 65_535, bits(12) | {PADDING: ("US", 65_535)}, (1000, 1255)),
        (
            "u2",
            4000 + GREY // 4,
            {PADDING: ("US", 4095), PADDING_LIMIT: ("US", 4000)},
            (1000, 1255),
        ),
        ("u2", 4095, {PADDING: ("US", 4095)} | rescale(1, -1024), (-24, 231)),
        ("i2", 3000, {PADDING: ("SS", 3000)}, (1000, 1255)),
        ("f4", np.nan, {0x280122: ("FL", np.nan)}, (1000, 1255)),
    ],
)
def test_padding_is_black(path, syntax, dtype, fill, tags, window):
    write(path, np.where(RIM, fill, GREY + 1000).astype(dtype), tags, syntax=syntax)
    assert_shows(path, GREY * ~RIM, window)


@pytest.mark.parametrize(
    ("fill", "padding"),
    [(-2000, ("SS", -2000)), (-2000, ("US", 63_536)), (-32_768, ("SS", -32_768))],
)
def test_padding_is_black_in_a_negative_too(path, fill, padding):
    tags = bits(12) | CT | rescale(1, 0) | {PADDING: padding}
    write(path, np.int16(np.where(RIM, fill, 355 - GREY)), tags, colours="MONOCHROME1")
    assert_shows(path, GREY * ~RIM, (100, 355))


def test_tissue_that_has_the_paddings_value_stays(path):
    water = np.where(RIM, 0, GREY | 1) - 100 * ~RIM
    water[9, 9] = 0
    write(path, np.int16(water), {PADDING: ("SS", 0)})
    assert_shows(path, (water + 100) * ~RIM, (-100, 155))


@pytest.mark.parametrize("syntax", [IMPLICIT, EXPLICIT, BIG])
@pytest.mark.parametrize(("vr", "depth"), [("OW", 16), ("US", 12)])
def test_a_modality_table_is_applied_and_a_voi_table_is_not(path, syntax, vr, depth):
    table = np.random.default_rng(2).permutation(256)[:200]
    item = {0x283002: ("US", [200, 20, depth]), 0x283006: (vr, table * 16)}
    write(path, np.uint16(GREY), {0x283000: ("SQ", item), 0x283010: ("SQ", item)}, syntax=syntax)
    assert_shows(path, table[(GREY - 20).clip(0, 199)], (0, 255 * 16))


def palette(entries, depth, first=0, *, packed=False):
    tags = {}
    for n, table in enumerate(entries):
        tags[0x281101 + n] = ("US", [len(table) % 2**16, first, depth])
        tags[0x281201 + n] = ("OW", np.uint8(table).view("<u2") if packed else table)
    return tags


@pytest.mark.parametrize("syntax", [IMPLICIT, EXPLICIT, BIG])
@pytest.mark.parametrize(
    ("places", "count", "first"),
    [(np.uint8(GREY), 256, 0), (np.uint16(GREY * 257), 2**16, 0), (np.uint16(TWELVE), 3000, 500)],
)
@pytest.mark.parametrize(
    ("depth", "factor", "packed"),
    [(16, 257, False), (16, 256, False), (16, 1, False), (8, 1, False), (8, 1, True)],
)
def test_a_palette_of_any_size_and_depth(path, syntax, places, count, first, depth, factor, packed):
    entries = np.random.default_rng(3).integers(256, size=(3, count))
    tags = palette(entries * factor, depth, first, packed=packed)
    write(path, places, tags, colours="PALETTE COLOR", syntax=syntax)
    assert_shows(path, entries.T[(places.astype(int) - first).clip(0, count - 1)])


def test_a_dark_picture_stays_dark_under_a_16_bit_palette(path):
    tags = palette([np.arange(256) ** 2] * 3, 16)
    assert_shows(write(path, np.uint8(GREY // 16), tags, colours="PALETTE COLOR"), 0 * GREY)


def test_a_segmented_palette(path):
    tags = {0x281101 + n: ("US", [256, 0, 16]) for n in range(3)}
    tags |= {0x281221 + n: ("OW", [0, 1, 0, 1, 255, 65_535]) for n in range(3)}  # one ramp
    assert_shows(write(path, np.uint8(GREY), tags, colours="PALETTE COLOR"), GREY)


@pytest.mark.parametrize("syntax", [EXPLICIT, BIG])
def test_colour(path, syntax):
    rgb = {"colours": "RGB", "syntax": syntax}
    assert_shows(write(path, np.uint16(COLOUR * 257), **rgb), COLOUR)
    planes = {
        0x280006: ("US", 1),
        0x7FE00010: ("OB", np.uint8(COLOUR).transpose(2, 0, 1).tobytes()),
    }
    assert_shows(write(path, np.uint8(COLOUR), planes, **rgb), COLOUR)
    ybr = np.asarray(Image.fromarray(np.uint8(COLOUR)).convert("YCbCr"))
    assert_shows(write(path, ybr, colours="YBR_FULL", syntax=syntax), COLOUR, within=3)


def compressed(values, form, **options):
    Image.fromarray(values).save(out := io.BytesIO(), form, **options)
    return out.getvalue()


def test_compressed_frames(path):
    deep, rgb = np.uint16(GREY * 257), np.uint8(COLOUR)
    frame = compressed(deep, "JPEG2000", no_jp2=True)
    assert_shows(write(path, deep, INVERSE, syntax=JPEG_2000, frame=frame), 255 - GREY)
    frame = compressed(rgb, "JPEG", quality=100, subsampling=0)
    adobe = b"\xff\xd8\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\1" + frame[20:]
    for each in (frame, adobe):
        write(path, rgb, colours="YBR_FULL", syntax=JPEG, frame=each)
        assert_shows(path, COLOUR, within=5)
    file = pydicom.dcmread(write(path, np.int16(GREY - 100), bits(12)))
    file.compress(pydicom.uid.RLELossless)
    file.save_as(path)
    assert_shows(path, GREY, (-100, 155))


@pytest.mark.parametrize("name", ["1.dcm", "IM0001", "1.2.840.77"])
@pytest.mark.parametrize("syntax", [IMPLICIT, EXPLICIT, BIG])
@pytest.mark.parametrize("start", [1, 2, 3])
def test_a_file_with_no_preamble(tmp_path, name, syntax, start):
    write(tmp_path / name, np.uint16(TWELVE), bits(12), syntax=syntax, start=start)
    assert_shows(tmp_path / name, GREY)


def test_a_file_that_begins_with_its_network_command(tmp_path):
    command = {0: ("UL", 10), 2: ("UI", "1")}
    write(tmp_path / "dump", np.uint8(GREY), command, syntax=IMPLICIT, start=3)
    assert_shows(tmp_path / "dump", GREY)


@pytest.mark.parametrize(
    ("number", "plugin", "advice"),
    [
        (51, "pylibjpeg", "12-bit JPEG.*`pip install pylibjpeg pylibjpeg-libjpeg`"),
        (70, "gdcm", "lossless JPEG.*`pip install python-gdcm`"),
        (80, "gdcm", "JPEG-LS.*`pip install python-gdcm`"),
        (201, "pylibjpeg", "JPEG 2000.*`pip install pylibjpeg pylibjpeg-openjpeg`"),
    ],
)
def test_the_advice_names_a_decoder_that_is_missing(path, monkeypatch, number, plugin, advice):
    def fail(*_, **__):
        raise RuntimeError

    syntax, flat = f"1.2.840.10008.1.2.4.{number}", np.full((8, 8), 2048, np.uint16)
    write(path, flat, bits(12), syntax=syntax, frame=twelve_bit_jpeg())
    monkeypatch.setattr(Decoder, "as_array", fail)
    for installed, message in [((), advice), ((plugin,), "is damaged")]:
        monkeypatch.setattr(Decoder, "available_plugins", installed)
        with pytest.raises(InputError, match=message):
            shown(path)


def test_12_bit_jpeg_is_read_or_its_decoder_is_named(path):
    flat, syntax = np.full((8, 8), 2048, np.uint16), pydicom.uid.JPEGExtended12Bit
    write(path, flat, bits(12), syntax=syntax, frame=twelve_bit_jpeg())
    if "pylibjpeg" in pydicom.pixels.get_decoder(syntax).available_plugins:
        assert_shows(path, flat // 16)
    else:
        with pytest.raises(InputError, match="pip install pylibjpeg pylibjpeg-libjpeg"):
            shown(path)


@pytest.mark.parametrize(
    ("values", "tags", "colours", "message"),
    [
        (GREY, {0x280008: ("IS", "2"), 0x280010: ("US", 9)}, "MONOCHROME2", "several frames"),
        (GREY, {0x280010: ("US", 9)}, "MONOCHROME2", "several frames"),
        (COLOUR, {}, "HSV", "export it as RGB"),
        (np.dstack([COLOUR, GREY]), {}, "CMYK", "export it as RGB"),
    ],
)
def test_what_would_be_misread_is_refused(path, values, tags, colours, message):
    with pytest.raises(InputError, match=message):
        shown(write(path, np.uint8(values), tags, colours=colours))
