"""Files that are written whole or not at all, and that say which format they are in."""

import fcntl
import hashlib
import json
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from safetensors import SafetensorError, safe_open

from secure_fed.errors import InputError

CHECKPOINT_FILE = "checkpoint.safetensors"
MODEL_FILE = "model.safetensors"
SIGNED_MODEL_FILE = "signed-model.safetensors"  # what the sites got, before any adaptation
# One key only: safetensors orders several at random, and equal models must be equal files.
NOTES_KEY = "secure-fed"

_Notes = TypeVar("_Notes")
_SCRATCH = ".secure-fed-*.tmp"
_PROBE_BYTES = 2**18
_TRIES, _SECONDS_BETWEEN_TRIES = 10, 0.03


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary file that durably takes `path`'s place if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(_SCRATCH.replace("*", secrets.token_hex(8)))
    scratch.touch(mode, exist_ok=False)
    try:
        yield scratch
        _flush(scratch)
        scratch.replace(path)
        _flush(path.parent)
    except OSError as error:
        if error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def refuse_to_replace(out: Path, *, force: bool) -> None:
    if out.exists() and not force:
        raise InputError(
            f"{out} already exists; choose another --out, or add --force to replace it"
        )


def require_room(folder: Path, size: int) -> None:
    """Raise `OSError` unless a file of this many bytes can be written in the folder."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            for _ in range(-(-size // _PROBE_BYTES)):
                file.write(bytes(_PROBE_BYTES))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None


def is_unused(folder: Path) -> bool:
    """Whether the folder is absent, or holds only the temporary files of a killed process."""
    if not folder.is_dir():
        return not folder.exists()
    return all(path.is_dir() or path.match(_SCRATCH) for path in folder.rglob("*"))


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Lock a party's folder for this process alone, and delete its old temporary files."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        for _ in range(_TRIES):  # `is_locked` holds it for a moment
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                break
            time.sleep(_SECONDS_BETWEEN_TRIES)
        else:
            raise InputError(f"{folder} is in use by another process; stop that one first")
        for scratch in folder.rglob(_SCRATCH):
            scratch.unlink()
        yield
    finally:
        os.close(descriptor)


def is_locked(folder: Path) -> bool:
    """Whether a process has the folder `locked`. It changes nothing."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "darwin":  # there, fsync leaves the data in the disk's cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256_of(path: Path) -> str:
    """Return a file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_bytes(path: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as scratch:
        scratch.write_bytes(data)


def write_json(path: Path, document: Mapping[str, Any], mode: int = 0o666) -> None:
    write_bytes(path, json.dumps(document, indent=2, allow_nan=False).encode() + b"\n", mode)


def read_json(path: Path, newest: int) -> dict[str, Any]:
    return parse_json(path.read_bytes(), path, newest)


@contextmanager
def open_tensors(path: Path, newest: int, framework: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Open a safetensors file, and yield it with its JSON notes, whose format is checked."""
    try:
        with safe_open(path, framework=framework) as file:
            yield file, parse_json((file.metadata() or {}).get(NOTES_KEY, ""), path, newest)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}); restore it from a backup") from None


def read_notes(
    path: Path, newest: int, kind: type[_Notes], upgrade: Callable[[dict[str, Any]], object]
) -> _Notes:
    """Read a safetensors file's notes, without torch. `upgrade` converts older formats."""
    with open_tensors(path, newest, "np") as (_, notes):
        try:
            return msgspec.convert(upgrade(notes), kind)
        except (msgspec.ValidationError, LookupError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged; restore it from a backup") from None


def parse_json(text: str | bytes, path: Path, newest: int) -> dict[str, Any]:
    """Parse a stored document, or raise `InputError` if it is damaged or newer than `newest`."""
    try:
        document: dict[str, Any] = json.loads(text)
        too_new = document["format"] > newest
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or secure-fed did not write it; restore it") from None
    if too_new:
        raise InputError(
            f"{path} has format {document['format']}, and this release reads up to {newest}; "
            "upgrade secure-fed"
        )
    return document
