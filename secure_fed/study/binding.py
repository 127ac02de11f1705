"""`run.json`: which run, of which study, a party's folder belongs to."""

import secrets
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from secure_fed.errors import InputError
from secure_fed.schema.settings import Settings
from secure_fed.storage import read_json, write_json
from secure_fed.study.checks import validate

FORMAT = 1
RUN_FILE = "run.json"
SIMULATION = "(simulation)"


@dataclass(frozen=True)
class Binding:
    party: str  # its name, or SIMULATION
    run: str | None  # None at a site that has approved the study and not yet joined
    study_digest: str
    study: dict[str, Any]
    nonce: str  # tells this folder from another that is made for the same run

    @classmethod
    def new(cls, party: str, run: str | None, settings: Settings) -> "Binding":
        return cls(party, run, settings.digest().hex(), settings.agreed(), secrets.token_hex(16))

    @classmethod
    def read(cls, path: Path) -> "Binding":
        stored = read_json(path, FORMAT)
        try:
            return cls(*(stored[field.name] for field in fields(cls)))
        except KeyError as error:
            raise InputError(f"{path} lacks {error}; restore it from a backup") from None

    def write(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **asdict(self)})

    def changes(self, settings: Settings) -> list[str]:
        """The sections that differ. Keys that a later release adds take their defaults."""
        before, now = validate(self.study).agreed(), settings.agreed()
        return sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
