"""Open and decode a party's image files, whether a folder or a table lists them."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image, TiffImagePlugin

from secure_fed.data import tiff
from secure_fed.data.pixels import GREY_MODES, MAX_PIXELS, ImageError, Pixels, check_size, pixels_of
from secure_fed.errors import CellError

_PICTURES = (".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".tif", ".tiff", ".bmp", ".webp")
_DICOM = (".dcm", ".dicom", ".ima")
SUFFIXES = _PICTURES + _DICOM

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_NO_PREAMBLE = re.compile(  # how a DICOM file without its preamble begins
    rb"DICM\x02\0"  # its mark
    rb"|[\x02\x08]\0.\0([A-Z]{2}|.\0\0\0)"  # an early element of group 2 or 8
    rb"|\0\x08\0.[A-Z]{2}"  # the same, big-endian
    rb"|\0\0\0\0\x04\0\0\0.{4}\0\0[\x01\x02]\0",  # the network command that it came with
    re.DOTALL,
)
_DEEP_JPEG = re.compile(rb"\xff[\xc1-\xc3]\0[\x0b\x11][\x09-\x10]")  # its frame's header
_HEADER_BYTES = 2**12
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, OverflowError, KeyError)

tiff.register_grey_samples()


class ImageFiles(ABC):
    """A list of image files. `names` are their paths from `root`, and a `row` indexes `names`."""

    root: Path
    names: list[str]

    @abstractmethod
    def error(self, row: int, complaint: str) -> CellError:
        """Return an error about one image. Its name may be a patient's, so it counts as data."""

    @contextmanager
    def blaming(self, row: int) -> Iterator[Path]:
        """Give the image's path, and turn an `ImageError` into an error that names the file."""
        try:
            yield self.root / self.names[row]
        except ImageError as error:
            raise self.error(row, str(error)) from None

    def shape(self, row: int) -> tuple[int, int, int]:
        """Return the channels, height and width, from the file's header alone."""
        with self.blaming(row) as path:
            if _is_dicom(path):
                from secure_fed.data.dicom import shape_of  # pydicom takes a while to load

                return shape_of(path)
            with open_image(path) as image:
                return 1 if image.mode in GREY_MODES else 3, image.height, image.width

    def pixels(self, row: int, *, rescale_is_unit: bool = False) -> Pixels:
        """Decode the image. `rescale_is_unit` is as in `PixelRules`."""
        with self.blaming(row) as path:
            if _is_dicom(path):
                from secure_fed.data.dicom import read_dicom

                return read_dicom(path, rescale_is_unit=rescale_is_unit)
            with open_image(path) as image:
                return pixels_of(image)


def is_image(path: Path) -> bool:
    """Return whether a file has an image's suffix, or begins as a DICOM file does."""
    return path.suffix.lower() in _PICTURES or _is_dicom(path)


def _is_dicom(path: Path) -> bool:
    if (suffix := path.suffix.lower()) in SUFFIXES or not path.is_file():
        return suffix in _DICOM
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or bool(_NO_PREAMBLE.match(start))


@contextmanager
def open_image(path: Path, formats: tuple[str, ...] = _FORMATS) -> Iterator[Image.Image]:
    """Open a file of one picture. Raise `ImageError` if it is damaged, also while it is decoded."""
    try:
        # The warnings are of odd EXIF, and of sizes that are refused here.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as image:
            if isinstance(image, TiffImagePlugin.TiffImageFile):
                if not tiff.seek_only_page(image):
                    raise ImageError("has several pages; save each as its own file")
            # A camera's JPEG may carry a preview or a depth map after the photograph itself.
            elif image.format != "MPO" and getattr(image, "is_animated", False):
                raise ImageError("has several frames; save each as its own file")
            check_size(image.height, image.width)
            yield image
    except Image.DecompressionBombError:
        raise ImageError(f"has over {MAX_PIXELS:,} pixels; shrink it") from None
    except (*_DAMAGE, MemoryError):  # a damaged length can ask for gigabytes
        raise ImageError(_why_unread(path)) from None


def _why_unread(path: Path) -> str:
    start = b""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    if start[128:132] == b"DICM":
        return "is a DICOM file; end its name with .dcm"
    if start.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return (
            "is damaged, or is a kind of TIFF that cannot be read, such as one of signed or float "
            "colour, or of more channels; save it as PNG, or in an .npz file"
        )
    if start.startswith(b"\xff\xd8") and _DEEP_JPEG.search(start):
        return "is a JPEG of more than 8 bits, which cannot be read; save it as a 16-bit PNG"
    return "is damaged, or is not an image; fix or remove it"
