"""Inspect one party's images, whether they are in a folder, an `.npz` file or a table's paths."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from os.path import isfile
from pathlib import Path

from secure_fed.data import cells
from secure_fed.data.image_files import SUFFIXES, ImageFiles, is_image
from secure_fed.data.image_folder import ImageFolder
from secure_fed.data.image_table import ImageTable, path_in
from secure_fed.data.npz_file import ImageArchive
from secure_fed.data.pixels import Pixels
from secure_fed.data.shading import is_deep, scale_of_type
from secure_fed.data.table_file import TableFile

_ALWAYS_BYTES = (".jpg", ".jpeg", ".jfif", ".jpe", ".webp", ".bmp")  # always 8 bits
_SAMPLE = 100  # images from each party, to draft a window from
_PREVIEW = 30  # images from each party, to judge their colours by
_PATHS_TRIED = 20
_FEW_COLUMNS = 3  # a path, a label and a patient


@dataclass
class ImageSet:
    """What `init` knows of one party's images.

    Attributes:
        shape: The number of images, and the largest channels, height and width.
        sample: Some of the images that may need a window, read lazily.
        labels: Each image's label, for an `.npz` file.
        extremes: The least and greatest pixel of an `.npz` file that may need a window.
        preview: A few images of any type, read lazily.
    """

    path: Path
    shape: tuple[int, ...]
    sample: Iterator[Pixels]
    labels: Sequence[str] = ()
    folder: ImageFolder | None = None
    has_test_set: bool = False
    remarks: list[str] = field(default_factory=list)
    extremes: tuple[float, float] | None = None
    preview: Iterable[Pixels] = ()


def look_at_folder(path: Path, *, labelled: bool) -> ImageSet:
    """Inspect a folder of images, or only its training part if it has parts."""
    folder = ImageFolder(path, "train", labelled=labelled)
    found = look_at_files(path, [folder])
    found.folder, found.has_test_set = folder, folder.has_test_set
    if folder.other_parts:
        others = " and ".join(f"{part}/" for part in folder.other_parts)
        found.remarks.append(f"only {folder.part}/ is trained on, and not {others}")
    if folder.skipped:
        found.remarks.append(f"files that are not images are left out: {folder.skipped} in {path}")
    return found


def look_at_archive(path: Path, *, labelled: bool) -> ImageSet:
    """Inspect the training images in an `.npz` file."""
    archive = ImageArchive(path, "train")
    has_classes = archive.has_labels and archive.label_array().size == archive.shape[0]
    labels = archive.labels() if labelled or has_classes else []
    found = ImageSet(path, archive.shape, iter(()), labels, None, archive.has_test_set)
    found.preview = _stored(archive, _PREVIEW)
    if is_deep(archive.dtype):
        found.sample, found.extremes = _stored(archive, _SAMPLE), archive.extremes()
    if archive.has_alpha:
        found.remarks.append("the images' fourth channel is taken for alpha, and is not used")
    return found


def look_at_table(file: TableFile, column: str) -> ImageSet:
    """Inspect the images whose paths are in this column of a table."""
    parts = [ImageTable(file, chunk, column) for chunk in file.chunks([column])]
    return look_at_files(file.path, parts)


def path_columns(file: TableFile) -> list[str]:
    """Return the columns that list image files. In a wide table, some of the files must exist."""
    names = [name for name in file.header if name and not file.repeats(name)]
    chunk, found = next(file.chunks(names)), []
    for name in names:
        texts = [text for text in chunk[name][:_PATHS_TRIED] if not cells.is_missing(text)]
        paths = [file.path.parent / path_in(text) for text in texts if cells.number(text) is None]
        are_named = len(names) <= _FEW_COLUMNS and all(p.suffix.lower() in SUFFIXES for p in paths)
        if paths and (are_named or any(isfile(p) and is_image(p) for p in paths)):  # noqa: PTH113
            found.append(name)
    return found


def look_at_files(path: Path, parts: Sequence[ImageFiles]) -> ImageSet:
    """Inspect the image files that these parts list."""
    places = [(files, row) for files in parts for row in range(len(files.names))]

    def spread(count: int, skipped: tuple[str, ...] = ()) -> Iterator[Pixels]:
        for files, row in places[:: max(1, len(places) // count)]:
            if not files.names[row].lower().endswith(skipped):
                yield files.pixels(row)

    largest = map(max, zip(*(files.shape(row) for files, row in places), strict=True))
    shape = len(places), *largest
    return ImageSet(path, shape, spread(_SAMPLE, _ALWAYS_BYTES), preview=spread(_PREVIEW))


def _stored(archive: ImageArchive, count: int) -> Iterator[Pixels]:
    for piece in islice(archive.pieces(1), 0, None, max(1, archive.shape[0] // count)):
        yield Pixels(piece[0], scale_of_type(archive.dtype))
