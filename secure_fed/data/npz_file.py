"""Read inputs and labels from an `.npz` file, which has one set or a train and a test part.

Inputs are unpacked a few at a time, and an array's header is checked before its data is read.
"""

import math
import zipfile
import zlib
from abc import ABC, abstractmethod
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
NAMES = (  # of the inputs and of their labels
    ("x", "y"),
    ("x_{}", "y_{}"),  # Keras's
    ("{}_images", "{}_labels"),  # MedMNIST's
    ("{}_x", "{}_y"),
    ("images", "labels"),
)
_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, SyntaxError, TokenError, TypeError)


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


class Archive(ABC):
    """One split of an `.npz` file. `label` names the array of labels, if its name is not usual."""

    noun: str  # what messages call the inputs
    names: Sequence[tuple[str, str]] = NAMES
    if_objects = ""  # what a message adds about an array of Python objects

    def __init__(self, path: Path, split: Split, label: str | None = None) -> None:
        self.path, self._split = path, split
        with self._open() as archive:
            self._members = {m.filename.removesuffix(".npy").lower(): m for m in archive.infolist()}
        unpacked = sum(member.file_size for member in self._members.values())
        if unpacked > MAX_UNPACKED:
            raise InputError(f"{path} unpacks to over 16 GiB; use fewer or smaller {self.noun}")
        refuse_expansion(path, unpacked, _HARMLESS, 200)
        x = next((x for x, _ in self.names if x.format(split) in self._members), "")
        if not x:
            raise InputError(
                f"{path} holds {', '.join(self._members) or 'nothing':.200}; "
                f"save the images or other inputs as x, x_{split} or {split}_images"
            )
        usual = [y for own, y in self.names if own == x]
        y = next((y for y in usual if y.format(split) in self._members), usual[0])
        self._x, self._is_split = x.format(split), "{}" in x
        self.label_name = (self.find(label) or label) if label else y.format(split)
        self.has_labels, self.where = self.label_name in self._members, f"{path}: {self._x}"
        self.has_test_set = "{}" in x and {x.format("test"), y.format("test")} <= {*self._members}
        self.is_named_images = "images" in x
        with self._array(self._x) as (header, _):
            if 0 in header.shape:
                raise InputError(f"{self.where} is empty; give a file with {self.noun}")
            self.dtype, self.shape = header.dtype, self._checked_shape(header)
        if self.shape[0] > max(_FEW_IMAGES, path.stat().st_size // _BYTES_OF_AN_IMAGE):
            raise InputError(
                f"{self.where} has {self.shape[0]:,} {self.noun}, nearly all blank; remove those"
            )

    @abstractmethod
    def _checked_shape(self, header: ArrayHeader) -> tuple[int, ...]:
        """Return the inputs' shape, or raise `InputError` if they cannot be of this kind."""

    def find(self, name: str) -> str | None:
        """Return the full name of this split's array of this name, such as `id_train` for `id`."""
        forms = (f"{name}_{self._split}", f"{self._split}_{name}") if self._is_split else (name,)
        return next((form.lower() for form in forms if form.lower() in self._members), None)

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with self.path.open("rb") as file, zipfile.ZipFile(file) as archive:
                yield archive
        except InputError:
            raise
        except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{self.path} cannot be read ({error!s:.100}); save plain arrays with numpy.savez"
            ) from None

    @contextmanager
    def _array(self, name: str) -> Iterator[tuple[ArrayHeader, IO[bytes]]]:
        """Open an array, and give its checked header and the stream of its data."""
        with self._open() as archive, archive.open(self._members[name]) as file:
            is_v1 = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_v1 else npy.read_array_header_2_0
            header = ArrayHeader(*read_header(file))
            if header.dtype.hasobject and name == self._x and self.if_objects:
                raise InputError(f"{self.where} holds Python objects{self.if_objects}")
            if header.dtype.hasobject:
                raise ValueError(f"{name} holds Python objects")
            size = math.prod(header.shape) * header.dtype.itemsize
            if min(header.shape, default=0) < 0 or size > self._members[name].file_size:
                raise ValueError(f"{name} holds less than its header says")
            yield header, file

    def stored(self, size: int) -> Iterator[NDArray[Any]]:
        """Yield the inputs as they are stored, `size` at a time."""
        with self._array(self._x) as (header, file):
            count, *each = header.shape
            whole = _read(file, header, header.shape) if header.fortran_order else None
            for start in range(0, count, size):
                if whole is None:
                    yield _read(file, header, (min(size, count - start), *each))
                else:  # each input is spread over the whole array
                    yield whole[start : start + size]

    def label_array(self) -> NDArray[Any]:
        """Return the labels as they are stored."""
        if not self.has_labels:
            raise InputError(f"{self.path} has no labels; save them as {self.label_name}")
        with self._array(self.label_name) as (header, file):
            return _read(file, header, header.shape)

    def labels(self) -> list[str]:
        """Return each input's one label as text."""
        return self._as_texts(self.label_array(), self.label_name, "label")

    def texts(self, name: str) -> list[str]:
        """Return, as text, an array that `find` gave, which has one value for each input."""
        with self._array(name) as (header, file):
            return self._as_texts(_read(file, header, header.shape), name, "value")

    def _as_texts(self, values: NDArray[Any], name: str, what: str) -> list[str]:
        count = self.shape[0]
        if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "buifSU":
            raise InputError(
                f"{self.path}: {name} has shape {values.shape}; give one {what} for each of "
                f"the {count} {self.noun}"
            )
        values = np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values
        texts: list[str] = values.reshape(-1).astype(str).tolist()
        return texts


class ImageArchive(Archive):
    """An `Archive` of images. `shape` is (images, 1 or 3 channels, height, width)."""

    noun = "images"

    def _checked_shape(self, header: ArrayHeader) -> tuple[int, ...]:
        if header.dtype.kind not in "buif":
            raise InputError(f"{self.where} has dtype {header.dtype}; save pixels as uint8")
        x = _channels_first(np.broadcast_to(np.uint8(0), header.shape))
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise InputError(
                f"{self.where} has shape {header.shape}; reshape it to (images, height, width), "
                "with a last axis of 3 for colour, or save a table as CSV"
            )
        try:
            check_size(*x.shape[2:])
        except ImageError as error:
            raise InputError(f"{self.where} has an image that {error}") from None
        self.has_alpha = math.prod(header.shape) > x.size
        return tuple(x.shape)

    def pieces(self, size: int | None = None) -> Iterator[NDArray[Any]]:
        """Yield the stored values as (N, C, H, W), `size` images at a time."""
        size = size or max(1, _VALUES_AT_A_TIME // math.prod(self.shape[1:]))
        return map(_channels_first, self.stored(size))

    def extremes(self) -> tuple[float, float]:
        """Return the least and the greatest pixel of the whole array."""
        ends = np.array([(piece.min(), piece.max()) for piece in self.pieces()], np.float64)
        if np.isnan(ends).any():
            raise InputError(f"{self.where} has pixels that are not numbers; fill them in")
        return float(ends.min()), float(ends.max())


def _read(file: IO[bytes], header: ArrayHeader, shape: Sequence[int]) -> NDArray[Any]:
    values = np.frombuffer(file.read(math.prod(shape) * header.dtype.itemsize), header.dtype)
    return values.reshape(shape, order="F" if header.fortran_order else "C")


def _channels_first(x: NDArray[Any]) -> NDArray[Any]:
    """Return the images as (N, C, H, W), without any alpha channel."""
    if x.ndim == 3:
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in (1, 3, 4):
        x = x.transpose(0, 3, 1, 2)
    return x[:, :3] if x.ndim == 4 and x.shape[1] == 4 else x
