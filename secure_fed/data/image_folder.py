"""A folder of images: a folder for each class, or flat if there are no labels."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from secure_fed.errors import CellError, InputError

MAX_PIXELS = 64_000_000
_SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"}
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_GREY = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")

log = logging.getLogger("secure_fed")


class ImageFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.skipped = path, 0
        self.names = sorted(self._walk(path, ()))
        if not self.names:
            raise InputError(f"{path} is empty of images; give a folder of JPEG, PNG or TIFF files")
        # The class is the first folder in an image's name.
        self.labels = [name.split("/")[0] if "/" in name else "" for name in self.names]

    def take_patients(self, level: str) -> list[str]:
        """Each image's folder at that level, from 1. The class is then the first other folder."""
        if not (level.isascii() and level.isdigit() and 0 < int(level[:3]) < 100):
            raise InputError(
                f"data.patient is {level!r}, and {self.path} is a folder; give the level of the "
                "patients' folders: 2 for CLASS/PATIENT/image.png, 1 for PATIENT/CLASS/image.png"
            )
        place, folders = int(level) - 1, [name.split("/")[:-1] for name in self.names]
        ids = [above.pop(place) if place < len(above) else "" for above in folders]
        self.labels = [above[0] if above else "" for above in folders]
        return ids

    def _walk(self, folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
        if folder.resolve() in above:
            raise InputError(f"{folder} links back to a folder above it; remove the link")
        for entry in os.scandir(folder):
            if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
                continue
            if entry.is_dir():
                yield from self._walk(Path(entry), (*above, folder.resolve()))
            elif Path(entry.name).suffix.lower() in _SUFFIXES:
                yield Path(entry).relative_to(self.path).as_posix()
            else:
                self.skipped += 1

    def warn_of_skipped(self) -> None:
        if self.skipped:
            log.warning("%s: %d files are not images, and are left out", self.path, self.skipped)

    def error(self, name: str, complaint: str) -> CellError:
        """A file's name may be a patient's, so it counts as data."""
        return CellError(f"{self.path}/\0 {complaint}", name)

    @contextmanager
    def _open(self, name: str) -> Iterator[Image.Image]:
        too_large = self.error(name, f"has over {MAX_PIXELS:,} pixels; shrink it")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of odd EXIF, and of sizes that are refused below
                with Image.open(self.path / name, formats=_FORMATS) as image:
                    if image.width * image.height > MAX_PIXELS:
                        raise too_large
                    if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
                        raise self.error(name, "has several pages; save each as its own file")
                    yield image
        except CellError:
            raise
        except Image.DecompressionBombError:
            raise too_large from None
        except (OSError, ValueError, SyntaxError, EOFError):
            raise self.error(name, "is damaged, or is not an image; fix or remove it") from None

    def shape(self, name: str) -> tuple[int, int, int]:
        """Channels, height and width, from the file's header alone."""
        with self._open(name) as image:
            return 1 if image.mode in _GREY else 3, image.height, image.width

    def pixels(self, name: str) -> Tensor:
        with self._open(name) as image:
            if image.mode in ("I", "F"):
                raise self.error(
                    name, "has 32-bit pixels of no set scale; save it with 8 or 16 bits"
                )
            return pixels_of(image)


def pixels_of(stored: Image.Image) -> Tensor:
    """uint8 of (1 or 3, H, W), upright. The scale follows from the image's type alone."""
    image = ImageOps.exif_transpose(stored)
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no set scale")
    if image.mode.startswith("I;16"):
        array = ((np.asarray(image).astype(np.uint32) + 128) // 257).astype(np.uint8)
    elif image.has_transparency_data:  # as a viewer shows it
        paper = Image.new("RGBA", image.size, "white")
        array = np.array(Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB"))
    else:
        array = np.array(image.convert("L" if image.mode in _GREY else "RGB"))
    return torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1)
