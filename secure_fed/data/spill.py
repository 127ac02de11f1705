"""Keep large tensors in unnamed temporary files, so that memory does not grow with the data."""

import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor

IN_MEMORY = 8 * 2**20  # bytes, for one tensor

_MAPS: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()
_LOCK = threading.Lock()


def concatenate(pieces: Iterable[Tensor]) -> Tensor:
    """Concatenate as `torch.cat` does, but into a memory-mapped file if the result is large."""
    rest, held, size = iter(pieces), [], 0
    for piece in rest:
        held.append(piece)
        size += piece.nbytes
        if size > IN_MEMORY:
            break
    else:
        return torch.cat(held)
    dtype, shape = held[0].dtype, held[0].shape[1:]
    with tempfile.TemporaryFile() as file:
        for piece in chain((held.pop(0) for _ in range(len(held))), rest):
            file.write(piece.contiguous().numpy().data)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)
    with _LOCK:
        _MAPS.add(mapped)
    return torch.frombuffer(mapped, dtype=dtype).view(-1, *shape)


def let_go() -> None:
    """Release the mapped pages from memory. They are read from the file again when needed."""
    with _LOCK:
        maps = list(_MAPS)
    for mapped in maps:
        mapped.madvise(mmap.MADV_DONTNEED)
