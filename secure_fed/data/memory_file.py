"""A stand-in for a data file, so that data in memory is read by the code that reads files."""

import io
import os
import zipfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path, PosixPath
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pyarrow


class MemoryFile(PosixPath):
    """A path whose content is a table, or the arrays of an `.npz` file. Nothing of it is on disk.

    Its text is only a name for messages. Read it through `open`: the operating system cannot.
    """

    table: "pyarrow.Table | None"
    arrays: Mapping[str, NDArray[Any]]
    keeps_every_row: bool  # even one that is blank or looks like a total, so predictions line up

    @classmethod
    def of(
        cls,
        name: str,
        table: "pyarrow.Table | None",
        arrays: Mapping[str, NDArray[Any]],
        keeps_every_row: bool = False,
    ) -> Self:
        """Return a file that holds either the table or the arrays."""
        file = cls(name)
        file.table, file.arrays, file.keeps_every_row = table, arrays, keeps_every_row
        return file

    @cached_property
    def _npz(self) -> bytes:
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for name, values in self.arrays.items():  # `savez` would take some names as options
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values, allow_pickle=False)
        return packed.getvalue()

    @property
    def suffix(self) -> str:
        return ".npz" if self.table is None else ".arrow"

    @property
    def parent(self) -> Any:
        """The folder at which the paths in a table start."""
        return Path.cwd()

    def open(self, *_: Any, **__: Any) -> Any:
        return io.BytesIO(self._npz)

    def stat(self, **_: Any) -> os.stat_result:
        return os.stat_result((0, 0, 0, 0, 0, 0, len(self._npz), 0, 0, 0))

    def exists(self, **_: Any) -> bool:
        return True

    def is_dir(self, **_: Any) -> bool:
        return False

    def resolve(self, strict: bool = False) -> Self:
        return self

    def __fspath__(self) -> NoReturn:
        raise TypeError(f"{self} is in memory, and has no path")

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, (str(self), self.table, self.arrays, self.keeps_every_row)
