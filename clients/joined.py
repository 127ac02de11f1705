"""An identity's record of each run that it has joined, and of how far its ledger has gone.

The record lies outside the run's folder, so no copy or backup of that folder takes it along.
It moves on before each answer leaves. So only a folder whose ledger holds every answer that was
sent can go on, and of two such folders only the first that answers.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from secure_fed.errors import InputError
from secure_fed.storage import read_json, write_json
from secure_fed.upgrade.identities import upgraded_run_record

FORMAT = 2


@dataclass(frozen=True)
class Joined:
    """`runs/RUN.json` in the identity's folder."""

    format: int
    folder: str
    approval: str
    head: str  # the ledger's hash at the last answer, or empty before the first

    @classmethod
    def read(cls, path: Path) -> "Joined":
        """Raises unless the record is whole."""
        try:
            return msgspec.convert(upgraded_run_record(read_json(path, FORMAT)), cls)
        except (InputError, msgspec.ValidationError) as error:
            if "upgrade secure-fed" in str(error):
                raise
        raise InputError(
            f"{path} is damaged; restore it from a backup, or delete it if this site is to take "
            "no further part in that run"
        )

    def write(self, path: Path) -> None:
        """Atomically and durably."""
        write_json(path, asdict(self))


def record_of(home: Path, run: str) -> Path:
    """Where the identity in `home` keeps its record of `run`."""
    return home / "runs" / f"{run}.json"


def records_in(home: Path) -> list[Path]:
    """A record's stem is its run."""
    return sorted((home / "runs").glob("[!.]*.json"))


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Wait for a folder that several runs share. Unlike `locked`, it leaves their scratch alone."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
