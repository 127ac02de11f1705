"""A party's status. Its attributes are the keys of `status --json`."""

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
    """`docs/reference/status.md` explains each."""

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
    withdrawn: dict[str, str] = {}  # site -> when
    sums_opened: int = 0
    sums_failed: int | None = None  # those that never opened; a site is not told
    attempts_repeated: int = 0
    dropouts: list[Absence] = []
    epsilon_spent: float | None = None
    epsilon_if_all_collude: float | None = None
    epsilon: float | None = None
    delta: float | None = None
    unit: str
    seconds_left: float | None = None
