"""Read images and labels from an `.npz` file, which has one set or a train and a test part.

Images are unpacked a few at a time, and an array's header is checked before its data is read.
"""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from secure_fed.data.formats.source import refuse_expansion
from secure_fed.data.pixels import ImageError, check_size
from secure_fed.errors import InputError

Split = Literal["train", "test"]

MAX_UNPACKED = 16 * 2**30
_HARMLESS = 2**29  # bytes, unpacked
_FEW_IMAGES, _BYTES_OF_AN_IMAGE = 2**16, 4  # more images must take this many bytes each
_VALUES_AT_A_TIME = 2**22
_NAMES = (  # of the images and of their labels
    ("x", "y"),
    ("x_{}", "y_{}"),  # Keras's
    ("{}_images", "{}_labels"),  # MedMNIST's
    ("{}_x", "{}_y"),
    ("images", "labels"),
)
_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, SyntaxError, TokenError, TypeError)


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


class ImageArchive:
    """One split of an `.npz` file. `shape` is (images, 1 or 3 channels, height, width)."""

    def __init__(self, path: Path, split: Split) -> None:
        self.path = path
        with self._open() as archive:
            self._members = {m.filename.removesuffix(".npy").lower(): m for m in archive.infolist()}
        unpacked = sum(member.file_size for member in self._members.values())
        if unpacked > MAX_UNPACKED:
            raise InputError(f"{path} unpacks to over 16 GiB; use fewer or smaller images")
        refuse_expansion(path, unpacked, _HARMLESS, 200)
        x, y = next((pair for pair in _NAMES if pair[0].format(split) in self._members), ("", ""))
        if not x:
            raise InputError(
                f"{path} holds {', '.join(self._members) or 'nothing':.200}; "
                f"save the images as x, x_{split} or {split}_images"
            )
        self._x, self.label_name = x.format(split), y.format(split)
        self.has_labels, self.where = self.label_name in self._members, f"{path}: {self._x}"
        self.has_test_set = "{}" in x and {x.format("test"), y.format("test")} <= {*self._members}
        with self._array(self._x) as (header, _):
            self.dtype, self.shape = header.dtype, self._checked_shape(header)
            self.has_alpha = math.prod(header.shape) > math.prod(self.shape)

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except InputError:
            raise
        except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{self.path} cannot be read ({error!s:.100}); save plain arrays with numpy.savez"
            ) from None

    @contextmanager
    def _array(self, name: str) -> Iterator[tuple[_Header, IO[bytes]]]:
        """Open an array, and give its checked header and the stream of its data."""
        with self._open() as archive, archive.open(self._members[name]) as file:
            is_v1 = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_v1 else npy.read_array_header_2_0
            header = _Header(*read_header(file))
            if header.dtype.hasobject:
                raise ValueError(f"{name} holds Python objects")
            size = math.prod(header.shape) * header.dtype.itemsize
            if min(header.shape, default=0) < 0 or size > self._members[name].file_size:
                raise ValueError(f"{name} holds less than its header says")
            yield header, file

    def _checked_shape(self, header: _Header) -> tuple[int, ...]:
        if 0 in header.shape:
            raise InputError(f"{self.where} is empty; give a file with images")
        if header.dtype.kind not in "buif":
            raise InputError(f"{self.where} has dtype {header.dtype}; save pixels as uint8")
        x = _channels_first(np.broadcast_to(np.uint8(0), header.shape))
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise InputError(
                f"{self.where} has shape {header.shape}; reshape it to (images, height, width), "
                "with a last axis of 3 for colour, or save a table as CSV"
            )
        if len(x) > max(_FEW_IMAGES, self.path.stat().st_size // _BYTES_OF_AN_IMAGE):
            raise InputError(f"{self.where} has {len(x):,} images, nearly all blank; remove those")
        try:
            check_size(*x.shape[2:])
        except ImageError as error:
            raise InputError(f"{self.where} has an image that {error}") from None
        return tuple(x.shape)

    def pieces(self, size: int | None = None) -> Iterator[NDArray[Any]]:
        """Yield the stored values as (N, C, H, W), `size` images at a time."""
        size = size or max(1, _VALUES_AT_A_TIME // math.prod(self.shape[1:]))
        with self._array(self._x) as (header, file):
            count, *each = header.shape
            whole = _read(file, header, header.shape) if header.fortran_order else None
            for start in range(0, count, size):
                if whole is None:
                    yield _channels_first(_read(file, header, (min(size, count - start), *each)))
                else:  # each image is spread over the whole array
                    yield _channels_first(whole[start : start + size])

    def extremes(self) -> tuple[float, float]:
        """Return the least and the greatest pixel of the whole array."""
        ends = np.array([(piece.min(), piece.max()) for piece in self.pieces()], np.float64)
        if np.isnan(ends).any():
            raise InputError(f"{self.where} has pixels that are not numbers; fill them in")
        return float(ends.min()), float(ends.max())

    def label_array(self) -> NDArray[Any]:
        """Return the labels as they are stored."""
        if not self.has_labels:
            raise InputError(f"{self.path} has no labels; save them as {self.label_name}")
        with self._array(self.label_name) as (header, file):
            return _read(file, header, header.shape)

    def labels(self) -> list[str]:
        """Return each image's one label as text."""
        y, images = self.label_array(), self.shape[0]
        if y.shape not in ((images,), (images, 1)) or y.dtype.kind not in "buifSU":
            raise InputError(
                f"{self.path}: {self.label_name} has shape {y.shape}; give one label for each of "
                f"the {images} images"
            )
        y = np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
        labels: list[str] = y.reshape(-1).astype(str).tolist()
        return labels


def _read(file: IO[bytes], header: _Header, shape: Sequence[int]) -> NDArray[Any]:
    values = np.frombuffer(file.read(math.prod(shape) * header.dtype.itemsize), header.dtype)
    return values.reshape(shape, order="F" if header.fortran_order else "C")


def _channels_first(x: NDArray[Any]) -> NDArray[Any]:
    """Return the images as (N, C, H, W), without any alpha channel."""
    if x.ndim == 3:
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in (1, 3, 4):
        x = x.transpose(0, 3, 1, 2)
    return x[:, :3] if x.ndim == 4 and x.shape[1] == 4 else x
