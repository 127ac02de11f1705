"""Turn a DICOM file's stored values into real ones (DICOM PS3.3, C.7.6.3 and C.11).

The file's own window or VOI table is not applied, since the study's window serves all sites.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
from pydicom.uid import UID
from scipy.ndimage import binary_propagation

from secure_fed.data.pixels import BYTE, Pixels, mirrored

_MOST_BITS = 16  # no scanner fills more, so the range of a wider type says nothing of the image
_PADDING_TAGS = ("Pixel", "FloatPixel", "DoubleFloatPixel")  # how their keywords begin


def displayed(raw: NDArray[Any], file: Dataset, *, rescale_is_unit: bool) -> Pixels:
    """Apply the file's palette, or else its padding, polarity and rescale.

    Where white is zero, values with no unit are mirrored, so that one window serves radiographs
    of both polarities. Values with a unit, such as Hounsfield's, are kept, and shown as a negative.
    `rescale_is_unit` is as in `PixelRules`.
    """
    values = _stored_bits(raw, file)
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return Pixels(_coloured(values[0], file), BYTE)
    if len(values) == 3:
        return Pixels(values, _scale_of(values, file))
    padding, rescale = _padding(raw, values, file), _holder_of_rescale(file)
    # A MONOCHROME1 file says INVERSE as well, and the two together mean one inversion.
    is_negative = (
        file.PhotometricInterpretation == "MONOCHROME1"
        or file.get("PresentationLUTShape") == "INVERSE"
    )
    if table := rescale.get("ModalityLUTSequence"):
        entries, first, bits = table[0].LUTDescriptor
        table[0].LUTDescriptor = [entries, first, 16]  # pydicom takes 8 or 16, and files say 12 too
        values = apply_modality_lut(values.astype(np.int64), rescale)
        if is_negative and not (rescale_is_unit or _is_unit(table[0].get("ModalityLUTType"))):
            values, is_negative = mirrored(values, bits), False
        return Pixels(values, None, is_negative, padding)
    slope = rescale.get("RescaleSlope") or file.get("DoseGridScaling") or 1
    intercept = rescale.get("RescaleIntercept") or 0
    is_rescaled = (slope, intercept) != (1, 0)
    has_unit = is_rescaled if rescale_is_unit else _has_unit(file, rescale)
    if is_negative and values.dtype.kind != "f" and not has_unit:
        values, is_negative = mirrored(values, file.BitsStored), False
    if not is_rescaled:
        return Pixels(values, _scale_of(values, file), is_negative, padding)
    return Pixels(values * np.float32(slope) + np.float32(intercept), None, is_negative, padding)


def _scale_of(values: NDArray[Any], file: Dataset) -> tuple[int, int] | None:
    is_settled = values.dtype.kind == "u" and file.BitsStored <= _MOST_BITS
    return (0, 2**file.BitsStored - 1) if is_settled else None


def _stored_bits(raw: NDArray[Any], file: Dataset) -> NDArray[Any]:
    """Drop the bits above the high bit and below the stored ones, which may hold an overlay."""
    if raw.dtype.kind == "f" or file.file_meta.TransferSyntaxUID.is_compressed:
        return raw
    width, bits, high = 8 * raw.itemsize, int(file.BitsStored), int(file.get("HighBit") or 0)
    if bits == width:
        return raw
    lowest: NDArray[Any] = (raw << (width - bits)) >> (width - bits)
    if not bits <= high < width:
        return lowest
    # Some programs give the word's last bit as the high bit, and still write from the first.
    if np.array_equal(lowest, raw) and (raw & (2 ** (high + 1 - bits) - 1)).any():
        return lowest
    return np.asarray((raw << (width - 1 - high)) >> (width - bits))


def _padding(raw: NDArray[Any], values: NDArray[Any], file: Dataset) -> NDArray[np.bool_] | None:
    """Mark the pixels that only fill the frame, as those around a CT's round field of view do."""
    kind = next((k for k in _PADDING_TAGS if file.get(f"{k}PaddingValue") is not None), None)
    if kind is None:
        return None
    value, limit = file.get(f"{kind}PaddingValue"), file.get(f"{kind}PaddingRangeLimit")
    ends = np.array([value, value if limit is None else limit])
    if values.dtype.kind != "f" and values.itemsize > 1:  # writers confuse signed and unsigned
        ends = ends.astype(values.dtype)
    low, high = ends.min(), ends.max()
    if np.isnan(low):
        return np.asarray(np.isnan(values))
    found: NDArray[np.bool_] = (low <= values) & (values <= high)
    if values.dtype.kind != "f" and int(low).bit_length() > file.BitsStored - (low < 0):
        found |= raw == low  # such as -32768, in an image of 12 bits
    if values.min() < low and high < values.max():
        # The standard forbids padding within the image's own range, but scanners write 0 there.
        # Tissue has that value too, so only what is joined to the frame's edge is padding.
        edge = found[0].copy()
        edge[1:-1, 1:-1] = False
        found = binary_propagation(edge, mask=found[0])[None]
    return found if found.any() else None


def _holder_of_rescale(file: Dataset) -> Dataset:
    """Return the dataset that holds the rescale: a functional group, in an enhanced image."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in file.get(groups) or ():
            for found in group.get("PixelValueTransformationSequence") or ():
                holder = Dataset(found)
                holder.file_meta = file.file_meta  # for a table's byte order
                return holder
    return file


def _has_unit(file: Dataset, rescale: Dataset) -> bool:
    """Return whether the rescale gives a physical unit. A CT's gives Hounsfield's by default."""
    if unit := rescale.get("RescaleType"):
        return _is_unit(unit)
    is_ct = file.get("Modality") == "CT" or "CT Image" in UID(file.get("SOPClassUID") or "").name
    return is_ct and "RescaleIntercept" in rescale


def _is_unit(name: str | None) -> bool:
    """Return whether this is one of the standard's physical units, and not `US` (unspecified)."""
    return name in ("HU", "HU_MOD", "OD", "MGML", "Z_EFF", "ED", "EDW", "PCT")


def _coloured(places: NDArray[Any], file: Dataset) -> NDArray[np.uint8]:
    """Look each pixel up in the palette. The whole palette settles its depth, and not the image."""
    count, first, _ = file.RedPaletteColorLookupTableDescriptor
    count = count or 2**16
    if "RedPaletteColorLookupTableData" in file:
        # pydicom ignores these tables' byte order, and reaches only 256 of their 8-bit entries.
        order = "<" if file.file_meta.TransferSyntaxUID.is_little_endian else ">"
        tables = [file.get(f"{c}PaletteColorLookupTableData") for c in ("Red", "Green", "Blue")]
        words = np.stack([np.frombuffer(table, f"{order}u2") for table in tables])
        palette = words if words.shape[1] >= count else words.astype("<u2").view("u1")
    else:
        file.pop("PixelPresentation", None)  # pydicom would take COLOR for a supplemental palette
        palette = apply_color_lut(np.arange(first, first + count), file).T[:3]
    palette = palette[:, :count] >> (8 if palette.max() > 255 else 0)
    return np.asarray(
        palette.astype(np.uint8)[:, (places.astype(np.int32) - first).clip(0, count - 1)]
    )
