"""List a folder of images, which has a folder for each class or, without labels, is flat.

Either may lie within `train/` and `test/`.
"""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from secure_fed.data.image_files import ImageFiles, is_image
from secure_fed.data.npz_file import Split
from secure_fed.errors import CellError, InputError
from secure_fed.study.keys.spelling import normalise

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "dicomdir"}
TRAIN_PARTS, TEST_PARTS = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_UNREAD_IMAGES = (
    *(".gif", ".heic", ".heif", ".avif", ".jp2", ".j2k", ".jxl", ".pgm", ".ppm", ".pbm"),
    *(".nii", ".nii.gz", ".mha", ".mhd", ".nrrd", ".svs", ".ndpi", ".czi", ".nd2"),
)
_DEEPEST = 50  # folders within folders


class ImageFolder(ImageFiles):
    """The images in a folder, or in the part of it that holds one split.

    Attributes:
        folders: For each image, the folders that it lies in, below any `train/` or `test/`.
        part: The top folder that is read, such as `train`. The `other_parts` are not read.
    """

    def __init__(
        self, path: Path, split: Split, classes: Collection[str] = (), *, labelled: bool
    ) -> None:
        self.root, self._others = path, list[str]()
        self.names = sorted(self._walk(path, ()))
        self.skipped = len(self._others)
        if labelled or not self.names:
            self._refuse_unread_images()
        if not self.names:
            raise InputError(
                f"{path} is empty of images; give a folder of JPEG, PNG, TIFF or DICOM files"
            )
        self.folders = [name.split("/")[:-1] for name in self.names]
        parts = self._parts(classes) if labelled or max(map(len, self.folders)) > 1 else {}
        wanted = (
            TEST_PARTS + TRAIN_PARTS
            if split == "test"
            else TRAIN_PARTS
            if labelled
            else TRAIN_PARTS + TEST_PARTS
        )
        self.part = next((parts[name] for name in wanted if name in parts), None)
        if parts and self.part is None:
            raise InputError(f"{path} has no train folder; add one, or give a folder within it")
        self.other_parts = [part for part in parts.values() if part != self.part]
        self.has_test_set = any(name in TEST_PARTS for name in parts)
        if self.part:
            self.names = [name for name in self.names if name.startswith(f"{self.part}/")]
            self.folders = [name.split("/")[1:-1] for name in self.names]

    def _parts(self, classes: Collection[str]) -> dict[str, str]:
        """Return the top folders by normalised name, if they are splits and not classes."""
        tops = dict.fromkeys(above[0] if above else "" for above in self.folders)
        names = {normalise(top): top for top in tops}
        parts = names.keys() & {*TRAIN_PARTS, *TEST_PARTS} - set(map(normalise, classes))
        if len(parts) == len(tops):
            return names
        if parts & {*TRAIN_PARTS} and parts & {*TEST_PARTS}:
            raise InputError(
                f"{self.root} has train and test folders, and other images beside them; "
                "move those away, or give the train folder"
            )
        return {}

    def labels(self, patient: str | None) -> list[str]:
        """Return each image's first folder that is not its patient's, or "" if it has none."""
        first = int(patient == "1")
        return [above[first] if len(above) > first else "" for above in self.folders]

    def patients(self, level: str) -> list[str]:
        """Return each image's folder at this level, counted from 1, or "" if it has none."""
        if level not in map(str, range(1, _DEEPEST)):
            raise InputError(
                f"the patient is {level!r}, and {self.root} is a folder; give the level of the "
                "patients' folders: 2 for CLASS/PATIENT/image.png, 1 for PATIENT/CLASS/image.png"
            )
        place = int(level) - 1
        return [above[place] if place < len(above) else "" for above in self.folders]

    def _walk(self, folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
        if folder.resolve() in above:
            raise InputError(f"{folder} links back to a folder above it; remove the link")
        if len(above) > _DEEPEST:
            raise InputError(f"{self.root} nests folders over {_DEEPEST} deep; flatten it")
        for entry in os.scandir(folder):
            if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
                continue
            if entry.is_dir():
                yield from self._walk(Path(entry), (*above, folder.resolve()))
            elif is_image(Path(entry)):
                yield Path(entry).relative_to(self.root).as_posix()
            else:
                self._others.append(Path(entry).relative_to(self.root).as_posix())

    def _refuse_unread_images(self) -> None:
        """Refuse images in unsupported formats, since skipping them could bias the data."""
        for name in sorted(self._others):
            if name.lower().endswith(_UNREAD_IMAGES):
                raise CellError(
                    f"{self.root}/\0 is an image in a format that cannot be read; convert it to "
                    "PNG, TIFF or DICOM, or move it out of the folder",
                    name,
                )

    def error(self, row: int, complaint: str) -> CellError:
        return CellError(f"{self.root}/\0 {complaint}", self.names[row])
