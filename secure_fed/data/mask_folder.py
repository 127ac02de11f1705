"""Read a folder that has `images/` and `masks/`, whose files are matched by their stems."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.image_folder import TEST_PARTS, TRAIN_PARTS, ImageFolder
from secure_fed.data.masks import MASK_SUFFIXES, StoredMask
from secure_fed.data.npz_file import Split
from secure_fed.data.patients import patient_numbers
from secure_fed.data.pixels import ImageError
from secure_fed.data.rows import Labels
from secure_fed.errors import CellError, InputError

IMAGES, MASKS = "images", "masks"


class MaskFolder:
    """A party's images and their masks. Images that need no masks may lie in the folder itself.

    `train/` and `test/` may lie above the two folders, or within each.

    Attributes:
        images: The listing of the images.
        masks: Each image's mask, as a path from the folder of masks, or None if it has none.
        strays: The number of masks that have no image.
    """

    def __init__(self, path: Path, split: Split, labels: Labels) -> None:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder; give one that has {IMAGES}/ and {MASKS}/")
        root, parts = path, _folders_in(path)
        if IMAGES not in parts:
            order = TEST_PARTS + TRAIN_PARTS if split == "test" else TRAIN_PARTS
            within = (parts[name] for name in order if name in parts)
            root = next((each for each in within if IMAGES in _folders_in(each)), path)
        folders = _folders_in(root)
        if IMAGES not in folders and (labels == "required" or MASKS in folders):
            raise InputError(
                f"{path} has no folder {IMAGES}/; put the images there, beside {MASKS}/"
            )
        if MASKS not in folders and labels == "required":
            raise InputError(f"{root} has no folder {MASKS}/; put a mask for each image there")
        self.images = ImageFolder(folders.get(IMAGES, root), split, labelled=labels == "required")
        self.has_test_set = self.images.has_test_set or (
            root != path and not parts.keys().isdisjoint(TEST_PARTS)
        )
        self.masks: list[str | None] = [None] * len(self.images.names)
        self._root, self.strays = folders.get(MASKS, root / MASKS), 0
        if labels != "ignored" and MASKS in folders:
            self._match(are_required=labels == "required")

    def stems(self) -> list[PurePosixPath]:
        """Return each image's path without its suffix. Raise `InputError` if two share one."""
        stems, seen = [_stem_of(name) for name in self.images.names], set[str]()
        for row, stem in enumerate(stems):
            if (key := _key(stem)) in seen:
                raise self.images.error(row, "has the stem of another image; rename or remove one")
            seen.add(key)
        return stems

    def _match(self, *, are_required: bool) -> None:
        """Find each mask in its image's subfolder or, if the stem is unique, at the top."""
        stems, files = self.stems(), defaultdict[str, list[str]](list)
        for folder in {PurePosixPath(), *(stem.parent for stem in stems)}:
            with suppress(FileNotFoundError):
                for entry in os.scandir(self._root / folder):
                    if entry.name.lower().endswith(MASK_SUFFIXES) and entry.name[0] != ".":
                        name = str(folder / entry.name)
                        files[_key(_stem_of(name))].append(name)
        uses = Counter(_key(stem.name) for stem in stems)
        for row, stem in enumerate(stems):
            keys = [_key(stem), *[_key(stem.name)] * (uses[_key(stem.name)] == 1)]
            found = next((files[key] for key in keys if key in files), [])
            if len(found) > 1:
                raise self.images.error(row, f"has several masks in {self._root}; keep one")
            if are_required and not found:
                raise self.images.error(
                    row,
                    f"has no mask of the same stem in {self._root}; add one, which is all 0 if "
                    "the image shows only background, or remove the image",
                )
            self.masks[row] = found[0] if found else None
        self.strays = len(files) - sum(name is not None for name in self.masks)

    def error(self, row: int, complaint: str) -> CellError:
        """Return an error about one mask. Its name may be a patient's, so it counts as data."""
        return CellError(f"{self._root}/\0 {complaint}", self.masks[row] or "")

    @contextmanager
    def opened(self, row: int) -> Iterator[StoredMask]:
        """Give an image's mask, and turn an `ImageError` into an error that names its file."""
        try:
            yield StoredMask.open(self._root / (self.masks[row] or ""))
        except ImageError as error:
            raise self.error(row, str(error)) from None

    def patients(self, level: str) -> NDArray[np.int64]:
        """Return a number for each image's patient, whose folder is at this level of `images/`."""
        complaint = (
            f"is in no patient's folder; move it to {IMAGES}/PATIENT/, or remove data.patient"
        )
        if not level.isdigit():
            raise InputError(
                f"the patient is {level!r}, and {self.images.root} is a folder; give the level of "
                f"the patients' folders, which is 1 for {IMAGES}/PATIENT/image.png"
            )
        ids = self.images.patients(level)
        return patient_numbers(ids, lambda row: self.images.error(row, complaint))


def has_masks(path: Path) -> bool:
    """Return whether this is a folder that has `images/` and `masks/`."""
    return path.is_dir() and {IMAGES, MASKS} <= _folders_in(path).keys()


def _folders_in(path: Path) -> dict[str, Path]:
    return {entry.name.lower(): Path(entry) for entry in os.scandir(path) if entry.is_dir()}


def _stem_of(name: str) -> PurePosixPath:
    """Return a path without its suffix. The last part of a DICOM file's UID is no suffix."""
    path = PurePosixPath(name)
    return path if path.suffix[1:].isdigit() else path.with_suffix("")


def _key(stem: PurePosixPath | str) -> str:
    return unicodedata.normalize("NFC", str(stem)).casefold()
