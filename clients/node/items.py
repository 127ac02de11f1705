"""A node's record of one proposal, from its arrival to the end of its run."""

from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from secure_fed.consortium.calls import StudyState
from secure_fed.consortium.members import Change
from secure_fed.consortium.proposals import SHORT, Sealed, Verdict
from secure_fed.consortium.studies import SETTINGS_FILE, Outline

ItemState = Literal[
    "checking",  # it is being compiled, and checked against the policy and the budget
    "waiting",  # for a person
    "approved",  # here, but its run has not begun
    "running",
    "withdrawing",
    "finished",
    "incomplete",  # the run ended early, or lacks a result
    "failed",
    "withdrawn",
    "declined",  # by a person
    "refused",  # by the node
    "closed",  # it will not run, for a cause outside this site
]
ACTIVE: tuple[ItemState, ...] = ("checking", "waiting", "approved", "running", "withdrawing")


class DataCheck(Struct, frozen=True):
    """How the site's data fits a study. Nothing that the node sends by itself depends on it."""

    fits: bool
    lines: list[tuple[str, bool]]  # each line, and whether it needs attention
    stamp: str = ""  # of the file as it was then


class Item(Struct, kw_only=True):
    """One proposal, as this site knows it."""

    id: str
    received: float
    state: ItemState
    author: str = ""
    expires: float = 0
    sites: list[str] = []
    note: str = ""  # why it is in this state; it stays at the site
    change: Change | None = None
    dataset: str = ""
    digest: str = ""
    outline: Outline | None = None
    check: DataCheck | None = None
    decision: Sealed | None = None
    is_recorded: bool = False  # the coordinator has that decision
    decided_by: str = ""
    decided_at: float = 0
    by_person: bool = False
    by_rule: bool = False  # a rule approved it
    at_coordinator: StudyState = "waiting"
    answers: dict[str, Verdict] = {}  # as the coordinator reports them
    began: float = 0
    seconds_run: float = 0
    has_failed: bool = False  # the node itself withdraws, because the run cannot go on here

    @property
    def short(self) -> str:
        """The id, as people see it."""
        return self.id[:SHORT]

    @property
    def title(self) -> str:
        """A few words on what it proposes. They may be the analyst's own."""
        if self.change:
            return self.change.title
        if self.outline:
            return self.outline.title
        return "A study that is being checked" if self.state == "checking" else "A proposal"

    @property
    def is_open(self) -> bool:
        """Whether the node still has something to do about it."""
        return self.state in ACTIVE or (self.decision is not None and not self.is_recorded)

    @property
    def is_spare(self) -> bool:
        """Whether it came to nothing, and no person decided on it."""
        return self.state in ("refused", "closed") and not (self.by_person or self.began)


class StudySettings(Struct, frozen=True):
    """What a compiled study states or defaults to, for comparing it with others."""

    keys: dict[str, Any]
    columns: list[str]  # those that the run reads


@lru_cache(maxsize=32)
def settings_in(folder: Path) -> StudySettings:
    """Read the settings of a study that has been checked. They never change afterwards."""
    return msgspec.json.decode((folder / SETTINGS_FILE).read_bytes(), type=StudySettings)
