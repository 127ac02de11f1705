"""`run.json`: which run, of which study, a party's folder belongs to."""

import secrets
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from secure_fed.errors import InputError
from secure_fed.plan import stored
from secure_fed.plan.plan import Plan
from secure_fed.storage import read_json, write_json
from secure_fed.study.checks import validate

FORMAT = 1
RUN_FILE = "run.json"
SIMULATION = "(simulation)"


def as_agreed_today(agreed: dict[str, Any]) -> dict[str, Any]:
    """A stored study, with any key that has since been given a default. It loads no code."""
    return agreed if stored.KEY in agreed else validate(agreed).agreed_keys


@dataclass(frozen=True)
class Binding:
    party: str  # its name, or SIMULATION
    run: str | None  # None at a site that has approved the study and not yet joined
    study_digest: str
    study: dict[str, Any]
    nonce: str  # tells this folder from another that is made for the same run

    @classmethod
    def new(cls, party: str, run: str | None, plan: Plan) -> "Binding":
        return cls(party, run, plan.digest.hex(), dict(plan.agreed), secrets.token_hex(16))

    @classmethod
    def read(cls, path: Path) -> "Binding":
        found = read_json(path, FORMAT)
        try:
            return cls(*(found[field.name] for field in fields(cls)))
        except KeyError as error:
            raise InputError(f"{path} lacks {error}; restore it from a backup") from None

    def write(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **asdict(self)})

    def changes(self, plan: Plan) -> list[str]:
        """The sections that differ."""
        before, now = as_agreed_today(self.study), plan.agreed
        return sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
