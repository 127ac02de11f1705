"""Images and labels in an `.npz` file: `x` and `y`, or a train and a test part."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from secure_fed.errors import InputError

Split = Literal["train", "test"]

MAX_UNPACKED = 16 * 2**30


class ImageArchive:
    """One part of the file. Arrays are read only when asked for."""

    def __init__(self, path: Path, split: Split) -> None:
        self.path = path
        with self._open() as archive:
            names = {name.lower(): name for name in archive.files}
            assert archive.zip is not None
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_UNPACKED:
                raise InputError(f"{path} unpacks to over 16 GiB; use fewer or smaller images")
        suffix = "" if "x" in names else f"_{split}"
        if f"x{suffix}" not in names:
            raise InputError(
                f"{path} holds {', '.join(names.values()) or 'nothing'}; "
                f"save the images as x or x_{split}"
            )
        self._x, self._y = names[f"x{suffix}"], names.get(f"y{suffix}")
        self.label_name = f"y{suffix}"
        self.has_labels = self._y is not None
        self.has_test_set = {"x_test", "y_test"} <= names.keys() and "x" not in names

    @contextmanager
    def _open(self) -> Iterator[NpzFile]:
        try:
            with self.path.open("rb") as file, NpzFile(file) as archive:
                yield archive
        except InputError:
            raise
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{self.path} cannot be read ({error}); save plain arrays with numpy.savez"
            ) from None

    def images(self) -> NDArray[np.uint8]:
        """(N, C, H, W), with 1 or 3 channels."""
        with self._open() as archive:
            x = np.asarray(archive[self._x])
        where = f"{self.path}: {self._x}"
        if x.size == 0:
            raise InputError(f"{where} is empty; give a file with images")
        if x.ndim == 3:
            x = x[:, None]
        elif x.ndim == 4 and x.shape[3] in (1, 3, 4):
            x = x.transpose(0, 3, 1, 2)
        if x.ndim != 4 or x.shape[1] not in (1, 3, 4):
            raise InputError(
                f"{where} has shape {x.shape}; reshape it to (images, height, width), with a "
                "last axis of 3 for colour, or save a table as CSV"
            )
        return _as_bytes(x[:, :3], where)

    def require_bytes(self) -> None:
        """The scale of other types is guessed from all pixels, so one row could change the rest."""
        with self._open() as archive:
            dtype = archive[self._x].dtype
        if dtype != np.uint8:
            raise InputError(
                f"{self.path}: {self._x} is {dtype}, whose scale would be fitted to the data, "
                "which DP does not allow; save the pixels as uint8"
            )

    def labels(self, images: int) -> list[str]:
        if self._y is None:
            raise InputError(f"{self.path} has no labels; save them as {self.label_name}")
        with self._open() as archive:
            y = np.asarray(archive[self._y])
        if y.shape not in ((images,), (images, 1)):
            raise InputError(
                f"{self.path}: {self._y} has shape {y.shape}; give one label for each of the "
                f"{images} images"
            )
        labels: list[str] = y.reshape(-1).astype(str).tolist()
        return labels


def _as_bytes(x: NDArray[Any], where: str) -> NDArray[np.uint8]:
    if x.dtype == np.uint8:
        return x
    if x.dtype.kind not in "buif":
        raise InputError(f"{where} has dtype {x.dtype}; save pixels as uint8")
    low, high = float(x.min()), float(x.max())
    scales = [(0, 1), (-1, 1), (0, 255)] + [(0, 65_535)] * (x.dtype == np.uint16)
    for black, white in scales:
        if black <= low and high <= white:
            scaled = (x.astype(np.float32) - black) * (255 / (white - black))
            return np.asarray(np.rint(scaled), np.uint8)
    raise InputError(f"{where} runs from {low:g} to {high:g}; scale pixels to 0..255 or 0..1")
