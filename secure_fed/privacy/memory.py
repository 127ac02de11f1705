"""Recognise a lack of memory, which under DP must not be mistaken for a bad row."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from secure_fed.errors import InputError

# Only a GPU's own allocator raises a class of its own. The others raise `RuntimeError`.
_WORDS = ("out of memory", "allocate memory", "not enough memory", "bad_alloc", "alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed, in Python or in torch, on a CPU or a GPU."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(word in str(error).lower() for word in _WORDS)


@contextmanager
def stopping_without_memory(batch_size: int) -> Iterator[None]:
    """Turn a failed allocation into an `InputError` that gives the fix.

    Use it only around work on made-up rows, so that stopping tells nothing of the real ones.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        fix = f"set privacy.physical_batch_size below {batch_size}"
        raise InputError(
            f"this machine has no memory for the model on a batch of {batch_size} under DP; free "
            f"some memory, or {fix if batch_size > 1 else 'use a larger machine'}"
        ) from None
