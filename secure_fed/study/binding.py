"""`run.json`, which records the run and the study that a party's folder belongs to."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from secure_fed.errors import InputError
from secure_fed.plan import stored
from secure_fed.plan.plan import Plan
from secure_fed.storage import read_json, write_json
from secure_fed.upgrade.run_state import refuse_to_continue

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
    def new(cls, party: str, run: str | None, plan: Plan) -> "Binding":
        return cls(party, run, plan.digest.hex(), dict(plan.agreed), secrets.token_hex(16))

    @classmethod
    def read(cls, path: Path) -> "Binding":
        try:
            return msgspec.convert(read_json(path, FORMAT), cls)
        except msgspec.ValidationError as error:
            raise InputError(f"{path} is damaged ({error}); restore it from a backup") from None

    def write(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **vars(self)})

    def changes(self, plan: Plan, folder: Path) -> list[str]:
        """Return the sections in which `plan` differs. Refuse a run of an earlier release."""
        refuse_to_continue(self.study, folder)
        before, now = self.study, plan.agreed
        changed = {key for key in before.keys() | now.keys() if before.get(key) != now.get(key)}
        return sorted(changed - {stored.KEY}) or ["its steps"] * bool(changed)
