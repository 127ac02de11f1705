"""Read a DICOM file's one frame. No tag's value is returned, or quoted in an error."""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.filereader import read_dataset, read_preamble
from pydicom.pixels.decoders.base import get_decoder

from secure_fed.data.dicom_display import displayed
from secure_fed.data.pixels import MAX_PIXELS, ImageError, Pixels, check_size

_MOST_BYTES = 8 * MAX_PIXELS
_DAMAGED = "is damaged, or is not DICOM; fix or remove it"
_SEVERAL_FRAMES = "has several frames; save each as its own file"
_ODD_COLOURS = "has its colours in a form that cannot be read; export it as RGB"
_GREY = ("MONOCHROME1", "MONOCHROME2")
# JPEG 2000's two colour transforms are undone by whatever decompressed the file.
_RGB = ("RGB", "YBR_ICT", "YBR_RCT")
_SYNTAXES: dict[tuple[bool | None, bool | None], uid.UID] = {  # by implicit VR and little endian
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_GDCM = ("gdcm", "python-gdcm")  # pydicom's name for a decoder, and the packages that hold it
_OPENJPEG = ("pylibjpeg", "pylibjpeg pylibjpeg-openjpeg")
_DECODERS = (  # for the kinds of compression that Pillow cannot decode
    ("12-bit JPEG", [uid.JPEGExtended12Bit], ("pylibjpeg", "pylibjpeg pylibjpeg-libjpeg")),
    ("lossless JPEG", [uid.JPEGLossless, uid.JPEGLosslessSV1], _GDCM),
    ("JPEG-LS", uid.JPEGLSTransferSyntaxes, _GDCM),
    ("a kind of JPEG 2000", uid.JPEG2000TransferSyntaxes, _OPENJPEG),
)


def shape_of(path: Path) -> tuple[int, int, int]:
    """Return the channels, height and width, from the header alone."""
    with _open(path, header_only=True) as file:
        return 1 if file.PhotometricInterpretation in _GREY else 3, file.Rows, file.Columns


def read_dicom(path: Path, *, rescale_is_unit: bool = False) -> Pixels:
    """Return a DICOM file's pixels. Raise `ImageError` unless it is one decodable frame."""
    with _open(path, header_only=False) as file:
        return displayed(_decoded(file), file, rescale_is_unit=rescale_is_unit)


@contextmanager
def _open(path: Path, *, header_only: bool) -> Iterator[pydicom.Dataset]:
    try:
        with warnings.catch_warnings(action="ignore"), _stream(path) as stream:  # they quote tags
            _refuse_expansion(stream)
            stream.seek(0)
            file = pydicom.dcmread(stream, stop_before_pixels=header_only, force=True)
            if "Rows" not in file and "SOPClassUID" in file:
                raise ImageError("is a DICOM file with no image, such as a report; remove it")
            check_size(file.Rows, file.Columns)
            if int(file.get("NumberOfFrames") or 1) > 1:
                raise ImageError(_SEVERAL_FRAMES)
            _complete(file)
            yield file
    except ImageError:
        raise
    except Exception:  # pydicom raises a dozen kinds
        raise ImageError(_DAMAGED) from None


def _stream(path: Path) -> BinaryIO:
    """Open the file, adding the preamble that pydicom needs if the file begins with `DICM`."""
    with path.open("rb") as file:
        start = file.read(132)
    if start.startswith(b"DICM\2\0") and not start.endswith(b"DICM"):
        return BytesIO(bytes(128) + path.read_bytes())
    return path.open("rb")


def _refuse_expansion(stream: BinaryIO) -> None:
    """Refuse a deflated file that is too large, before pydicom inflates all of it in memory."""
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while piece := stream.read(2**14):
        size += len(inflater.decompress(piece))
        if size > _MOST_BYTES:
            raise ImageError(f"unpacks to over {_MOST_BYTES:,} bytes; shrink it")


def _complete(file: pydicom.Dataset) -> None:
    """Fill in what a file lacks if it was saved from the network, or by an ACR-NEMA scanner."""
    if not file.file_meta.get("TransferSyntaxUID"):
        file.file_meta.TransferSyntaxUID = _SYNTAXES[file.original_encoding]
    file.setdefault("SamplesPerPixel", 1)
    if file.SamplesPerPixel == 1:
        file.setdefault("PhotometricInterpretation", "MONOCHROME2")


def _decoded(file: pydicom.Dataset) -> NDArray[Any]:
    """Return the stored values as (1 or 3, height, width), with colour as RGB.

    The bits that an uncompressed file does not use for its values are still in place.
    """
    if file.SamplesPerPixel not in (1, 3):
        raise ImageError(_ODD_COLOURS)
    syntax = file.file_meta.TransferSyntaxUID
    options = dict[str, Any]() if syntax.is_compressed else {"correct_unused_bits": False}
    if _has_adobe_marker(file):
        options |= {"decoding_plugin": "pillow", "raw": True}
    try:
        stored, found = get_decoder(syntax).as_array(file, **options)
    except (RuntimeError, NotImplementedError):
        raise ImageError(_why_undecoded(file)) from None
    if int(found["number_of_frames"]) > 1:
        raise ImageError(_SEVERAL_FRAMES)
    colours = "RGB" if "raw" in options else found["photometric_interpretation"]
    if colours not in (_RGB if file.SamplesPerPixel == 3 else (*_GREY, "PALETTE COLOR")):
        raise ImageError(_ODD_COLOURS)
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    return stored.reshape(file.Rows, file.Columns, file.SamplesPerPixel).transpose(2, 0, 1)


def _has_adobe_marker(file: pydicom.Dataset) -> bool:
    """Return whether this is a JPEG that Pillow converts to RGB, which pydicom must not repeat."""
    is_jpeg = file.file_meta.TransferSyntaxUID in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
    if not is_jpeg or (file.SamplesPerPixel, file.BitsStored) != (3, 8):
        return False
    with Image.open(BytesIO(get_frame(file.PixelData, 0, number_of_frames=1)), "r", ["JPEG"]) as it:
        return "adobe_transform" in it.info


def _why_undecoded(file: pydicom.Dataset) -> str:
    syntax = file.file_meta.TransferSyntaxUID
    is_8_bit_jpeg = syntax == uid.JPEGExtended12Bit and file.BitsStored <= 8
    if is_8_bit_jpeg or syntax in (uid.JPEGBaseline8Bit, uid.RLELossless):
        return _DAMAGED
    for name, syntaxes, (plugin, packages) in _DECODERS:
        if syntax not in syntaxes:
            continue
        with suppress(NotImplementedError):  # pydicom has no decoder for multi-component JPEG 2000
            if plugin in get_decoder(syntax).available_plugins:
                return f"is damaged, since it cannot be decoded as {name}; export it again"
            return (
                f"is compressed as {name}, which needs another decoder; run `pip install "
                f"{packages}`, or export it uncompressed"
            )
    return "is compressed in a way that cannot be decoded, such as video; export it uncompressed"
