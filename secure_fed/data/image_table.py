"""List the images in a table that has a row for each: its path, and perhaps label and patient."""

from os.path import isfile

from secure_fed.data.image_files import ImageFiles
from secure_fed.data.table_file import Chunk, TableFile
from secure_fed.errors import CellError


class ImageTable(ImageFiles):
    """The images of some rows. Paths start at the table's folder, and may have backslashes."""

    def __init__(self, file: TableFile, chunk: Chunk, column: str) -> None:
        self._file, self._chunk, self._column = file, chunk, column
        self.root, self.names = file.path.parent, list(map(path_in, chunk[column]))
        for row, name in enumerate(self.names):
            if not isfile(self.root / name):  # noqa: PTH113 (Path's own raises on a long name)
                raise self.error(row, "is no file; give each path from the table's own folder")

    def error(self, row: int, complaint: str) -> CellError:
        chunk, column = self._chunk, self._column
        return self._file.error(chunk, column, chunk[column][row], complaint)


def path_in(cell: str) -> str:
    """Return the path in a cell, with forward slashes."""
    return cell.strip().replace("\\", "/")
