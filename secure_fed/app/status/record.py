"""The records that `status --json` prints. Their attributes are its keys."""

from typing import Literal

from msgspec import Struct

FORMAT = 1
State = Literal["running", "stopped", "finished", "ended early", "withdrawn", "failed"]


class Absence(Struct, frozen=True):
    """One site's dropout from one sum."""

    round: int
    step: str
    site: str
    cause: str


class Status(Struct, kw_only=True):
    """A party's status. `docs/reference/status.md` explains each attribute."""

    format: int = FORMAT
    party: str
    kind: Literal["coordinator", "site", "simulation"]
    run: str | None
    study_digest: str
    method: str
    state: State
    trouble: str | None = None
    round: int = 0
    rounds: int
    step: str | None = None
    connected: list[str] = []
    awaited: list[str] = []
    withdrawn: dict[str, str] = {}  # The time at which each of these sites withdrew.
    sums_opened: int = 0
    sums_failed: int | None = None  # A site is not told of sums that never opened.
    attempts_repeated: int = 0
    dropouts: list[Absence] = []
    epsilon_spent: float | None = None
    epsilon_if_all_collude: float | None = None
    epsilon: float | None = None
    delta: float | None = None
    unit: str
    seconds_left: float | None = None
