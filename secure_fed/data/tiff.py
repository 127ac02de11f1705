"""Work around the TIFF layouts that Pillow refuses or misreads."""

from typing import Any

from numpy.typing import NDArray
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import II, MM, OPEN_INFO, TiffImageFile

_MOST_PAGES = 32  # an image, and its reduced copies
_REDUCED = 1  # a bit of NewSubfileType
_WHITE_IS_ZERO, _SEPARATE_PLANES = 0, 2
_UNSIGNED, _SIGNED, _FLOAT = (1,), (2,), (3,)
# libtiff hands over samples in this machine's byte order, but Pillow would swap these again.
_NATIVE = {
    "I;16BS": "I;16NS",
    "I;32B": "I;32N",
    "I;32BS": "I;32NS",
    "F;32BF": "F;32NF",
    "F;64BF": "F;64NF",
}
# Pillow can unpack these grey samples, but lists them for some byte orders and polarities only.
_GREY_SAMPLES = {  # the mode, and the layout's name when little-endian and when big-endian
    (_UNSIGNED, 16): ("I;16", "I;16", "I;16B"),
    (_UNSIGNED, 32): ("I", "I;32", "I;32B"),
    (_SIGNED, 16): ("I", "I;16S", "I;16BS"),
    (_SIGNED, 32): ("I", "I;32S", "I;32BS"),
    (_FLOAT, 64): ("F", "F;64F", "F;64BF"),
}


def register_grey_samples() -> None:
    """Add the kinds of grey image that Pillow's table lacks. Its own entries stay as they are."""
    for (form, bits), (mode, *layouts) in _GREY_SAMPLES.items():
        for order, layout in zip((II, MM), layouts, strict=True):
            for photometric in (0, 1):
                OPEN_INFO.setdefault((order, photometric, form, 1, (bits,), ()), (mode, layout))


def seek_only_page(image: TiffImageFile) -> bool:
    """Go to the largest page, and return whether all others are marked as reduced copies of it."""
    pages = list[tuple[int, bool]]()
    try:
        while len(pages) <= _MOST_PAGES:
            image.seek(len(pages))
            is_reduced = bool(image.tag_v2.get(Base.NewSubfileType, 0) & _REDUCED)
            pages.append((image.width * image.height, is_reduced))
    except EOFError:
        largest = max(pages)
        image.seek(pages.index(largest))
        pages.remove(largest)
        return all(is_reduced and area < largest[0] for area, is_reduced in pages)
    return False


def load(image: TiffImageFile) -> None:
    """Decode the pixels, including those in layouts that Pillow by itself would scramble."""
    if not image.tile:  # they are decoded already
        return
    image.tile = [
        tile._replace(args=(_raw_mode(image, tile.codec_name, tile.args[0]), *tile.args[1:]))
        for tile in image.tile
        if isinstance(tile.args, tuple)
    ]
    # Given a name, Pillow maps the file into memory with the width that it has after rotation.
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name
    if image.mode == "P" and max(colours := image.tag_v2[Base.ColorMap]) < 256:
        image.putpalette(colours, "RGB;L")  # some programs write 8 bits where 16 belong


def has_grey_planes(image: TiffImageFile) -> bool:
    """Return whether the image has several grey planes, of which Pillow would keep only one."""
    found = image.tag_v2
    is_planar = found.get(Base.PlanarConfiguration) == _SEPARATE_PLANES
    is_grey = image.mode not in ("RGB", "RGBA", "CMYK", "YCbCr", "LAB")
    return is_planar and is_grey and found.get(Base.SamplesPerPixel, 1) > 1


def _raw_mode(image: TiffImageFile, codec: str, proposed: str) -> str:
    """Return Pillow's name for how a tile's bytes are laid out."""
    found = image.tag_v2
    if codec == "libtiff":
        return _NATIVE.get(proposed, proposed)
    if found.get(Base.PlanarConfiguration) != _SEPARATE_PLANES:
        return proposed
    # For separate planes Pillow keeps the band's letter alone, and so loses depth and polarity.
    bits = found.get(Base.BitsPerSample, (1,))
    if found.get(Base.SamplesPerPixel, 1) > 1:
        order = "B" if found.prefix == MM else "L"
        return f"{proposed[0]};16{order}" if bits[0] == 16 else proposed
    photometric = found.get(Base.PhotometricInterpretation, _WHITE_IS_ZERO)
    layout = found.get(Base.SampleFormat, _UNSIGNED), found.get(Base.FillOrder, 1), bits, ()
    return OPEN_INFO[found.prefix, photometric, *layout][1]


def bits_of(image: TiffImageFile) -> int:
    """Return the number of bits in one sample."""
    return int(image.tag_v2.get(Base.BitsPerSample, (1,))[0])


def with_own_sign(image: TiffImageFile, values: NDArray[Any]) -> NDArray[Any]:
    """Correct the sign: Pillow reads signed 8-bit as unsigned, and unsigned 32-bit as signed."""
    form = image.tag_v2.get(Base.SampleFormat, _UNSIGNED)[:1]
    if (image.mode, form) == ("L", _SIGNED):
        return values.view("i1")
    return values.view("u4") if (image.mode, form) == ("I", _UNSIGNED) else values


def is_negative(image: TiffImageFile) -> bool:
    """Return whether white is zero in the decoded values. Pillow inverts only up to 8 bits."""
    photometric = image.tag_v2.get(Base.PhotometricInterpretation)
    return photometric == _WHITE_IS_ZERO and bits_of(image) > 8
