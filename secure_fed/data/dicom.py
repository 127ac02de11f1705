"""One frame from a DICOM file. Only its pixels come out: no tag does, even in an error."""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pydicom
from pydicom.filereader import read_file_meta_info
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
from pydicom.pixels.utils import pixel_array
from pydicom.uid import DeflatedExplicitVRLittleEndian

from secure_fed.data.pixels import MAX_PIXELS, ImageError, Pixels, check_size, mirrored

_MOST_BYTES = 8 * MAX_PIXELS
_BEFORE_META = 144  # bytes: the preamble, its mark, and the length of the meta information


def shape_of(path: Path) -> tuple[int, int, int]:
    """Channels, height and width."""
    with _open(path, header_only=True) as file:
        is_grey = file.PhotometricInterpretation.startswith("MONOCHROME")
        return 1 if is_grey else 3, file.Rows, file.Columns


def read_dicom(path: Path) -> Pixels:
    """After the file's rescale. Its own window is not used, since the study's serves all sites."""
    with _open(path, header_only=False) as file:
        try:
            stored = pixel_array(file)
        except (RuntimeError, NotImplementedError):
            raise ImageError(
                "is damaged, or compressed in a way that needs another decoder; install "
                "python-gdcm, or export it uncompressed"
            ) from None
        stored = stored.reshape(file.Rows, file.Columns, -1)  # a frame too many shows here
        if stored.shape[2] != file.SamplesPerPixel or stored.shape[2] not in (1, 3):
            raise ValueError("the pixels do not fit the header")
        if file.PhotometricInterpretation == "PALETTE COLOR":
            colours = apply_color_lut(stored[..., 0], file)[..., :3]
            if colours.itemsize > 1 and colours.max() > 255:
                colours = colours >> 8
            return Pixels(colours.transpose(2, 0, 1), (0, 255))
        values, rescale = stored.transpose(2, 0, 1), _holder_of_rescale(file)
        is_negative = file.PhotometricInterpretation == "MONOCHROME1"
        line = rescale.get("RescaleSlope"), rescale.get("RescaleIntercept")
        if rescale.get("ModalityLUTSequence"):
            return Pixels(apply_modality_lut(values, rescale), None, is_negative)
        if line[0] not in (None, 1) or line[1] or values.dtype.kind == "f":
            rescaled = values * np.float32(line[0] or 1) + np.float32(line[1] or 0)
            return Pixels(rescaled, None, is_negative)
        scale = (0, 2**file.BitsStored - 1) if values.dtype.kind == "u" else None
        return Pixels(mirrored(values, file.BitsStored) if is_negative else values, scale)


@contextmanager
def _open(path: Path, *, header_only: bool) -> Iterator[pydicom.Dataset]:
    try:
        with warnings.catch_warnings(action="ignore"):  # they quote tags
            _refuse_expansion(path)
            file = pydicom.dcmread(path, stop_before_pixels=header_only)
            if "Rows" not in file:
                raise ImageError("is a DICOM file with no image, such as a report; remove it")
            check_size(file.Rows, file.Columns)
            if int(file.get("NumberOfFrames") or 1) > 1:
                raise ImageError("has several frames; save each as its own file")
            yield file
    except ImageError:
        raise
    except Exception:  # pydicom raises a dozen kinds
        raise ImageError("is damaged, or is not DICOM; fix or remove it") from None


def _refuse_expansion(path: Path) -> None:
    """pydicom would inflate a deflated file whole."""
    meta = read_file_meta_info(path)
    if meta.get("TransferSyntaxUID") != DeflatedExplicitVRLittleEndian:
        return
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    with path.open("rb") as file:
        file.seek(_BEFORE_META + meta.FileMetaInformationGroupLength)
        while piece := file.read(2**14):
            size += len(inflater.decompress(piece))
            if size > _MOST_BYTES:
                raise ImageError(f"unpacks to over {_MOST_BYTES:,} bytes; shrink it")


def _holder_of_rescale(file: pydicom.Dataset) -> pydicom.Dataset:
    """An enhanced image keeps it in a functional group."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in file.get(groups) or ():
            for found in group.get("PixelValueTransformationSequence") or ():
                return pydicom.Dataset(found)
    return file
