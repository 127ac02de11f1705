"""A party's image files, however they are listed: by folders, or by a table."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from secure_fed.data.pixels import GREY_MODES, MAX_PIXELS, ImageError, Pixels, check_size, pixels_of
from secure_fed.errors import CellError

_PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
_DICOM = (".dcm", ".dicom", ".ima")
SUFFIXES = _PICTURES + _DICOM

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")


class ImageFiles(ABC):
    """`names` are the images' paths from `root`. An image is known by its place among them."""

    root: Path
    names: list[str]

    @abstractmethod
    def error(self, row: int, complaint: str) -> CellError:
        """About one image. Its name may be a patient's, so it counts as data."""

    @contextmanager
    def blaming(self, row: int) -> Iterator[Path]:
        """Gives the image's path, and its name to an `ImageError`."""
        try:
            yield self.root / self.names[row]
        except ImageError as error:
            raise self.error(row, str(error)) from None

    def shape(self, row: int) -> tuple[int, int, int]:
        """Channels, height and width, from the file's header alone."""
        with self.blaming(row) as path:
            if _is_dicom(path):
                from secure_fed.data.dicom import shape_of  # pydicom takes a while to load

                return shape_of(path)
            with _open(path) as image:
                return 1 if image.mode in GREY_MODES else 3, image.height, image.width

    def pixels(self, row: int) -> Pixels:
        with self.blaming(row) as path:
            if _is_dicom(path):
                from secure_fed.data.dicom import read_dicom

                return read_dicom(path)
            with _open(path) as image:
                return pixels_of(image)


def is_image(path: Path) -> bool:
    """By its suffix or, since scanners often give none, by DICOM's mark."""
    return path.suffix.lower() in _PICTURES or _is_dicom(path)


def _is_dicom(path: Path) -> bool:
    if (suffix := path.suffix.lower()) in SUFFIXES or not path.is_file():
        return suffix in _DICOM
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    try:
        # The warnings are of odd EXIF, and of sizes that are refused here.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            check_size(image.height, image.width)
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                raise ImageError("has several pages; save each as its own file")
            yield image
    except Image.DecompressionBombError:
        raise ImageError(f"has over {MAX_PIXELS:,} pixels; shrink it") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, OverflowError):
        raise ImageError("is damaged, or is not an image; fix or remove it") from None
