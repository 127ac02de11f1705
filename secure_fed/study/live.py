"""`status.json`: what a deployed party is doing now. No party reads it back; it is for people."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from secure_fed.errors import InputError, SecureFedError
from secure_fed.storage import read_json, write_json

FORMAT = 1
LIVE_FILE = "status.json"
_SECONDS_BETWEEN_LOOKS = 0.25


class Live(Struct, frozen=True):
    """The state of a running party, as far as its other files do not record it."""

    format: int = FORMAT
    round: int = 0
    step: str | None = None
    connected: tuple[str, ...] = ()
    awaited: tuple[str, ...] = ()
    trouble: str | None = None  # why a site has no link, or why the party stopped
    coordinator: str | None = None  # the address that a site dials
    proxy: str | None = None  # never with its password


def read_live(folder: Path) -> Live:
    """Return a party's status, or an empty record if it has none, as in a simulation."""
    if not (path := folder / LIVE_FILE).exists():
        return Live()
    try:
        return msgspec.convert(read_json(path, FORMAT), Live)
    except msgspec.ValidationError:
        raise InputError(f"{path} is damaged; delete it") from None


@contextmanager
def published(folder: Path, now: Callable[[], Live]) -> Iterator[None]:
    """Keep the file up to date from a thread. If the block fails, the file says why."""
    over, trouble = threading.Event(), None

    def write(live: Live) -> None:
        with suppress(OSError):  # a full disk is reported when the run's own files are written
            write_json(folder / LIVE_FILE, msgspec.to_builtins(live))

    def follow(written: Live) -> None:
        while not over.wait(_SECONDS_BETWEEN_LOOKS):
            if (live := now()) != written:
                write(written := live)

    write(first := now())
    thread = threading.Thread(target=follow, args=(first,), daemon=True)
    thread.start()
    try:
        yield
    except (SecureFedError, OSError) as error:
        trouble = str(error)
        raise
    finally:
        over.set()
        thread.join()
        write(msgspec.structs.replace(now(), connected=(), awaited=(), trouble=trouble))
