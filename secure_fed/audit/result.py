"""The result of an audit. The attributes of these records are the keys of `audit --json`."""

from msgspec import Struct

FORMAT = 1


class StepUploads(Struct, frozen=True):
    """All that one site uploaded for one step of the plan."""

    step: str
    meaning: str
    times: int
    bytes: int
    protection: list[str]
    smallest_cohort: int | None  # Only the site's own ledger can tell this.
    in_groups: bool


class SiteTraffic(Struct, frozen=True):
    """All that one site sent, and the privacy loss that follows from its ledger."""

    messages: int
    bytes: int
    refusals: int
    first: str | None
    last: str | None
    uploads: list[StepUploads]
    epsilon: float | None
    epsilon_if_all_collude: float | None


class AttestedModel(Struct, frozen=True):
    """The final model that the logs name, and the files that were found to hold it."""

    sha256: str
    signed_by: list[str]
    files: list[str]


class AuditResult(Struct, frozen=True, kw_only=True):
    """Whether the logs verify. If they do not, `problem` names the first broken entry."""

    format: int = FORMAT
    ok: bool = True
    problem: str | None = None


class PassedAudit(AuditResult, frozen=True, kw_only=True):
    """What the logs establish, once all of them have verified."""

    verdict: tuple[str, str]  # A heading, and the sentences that follow it.
    simulated: bool
    complete: bool
    finished: bool
    ended_early: bool
    against_own_study: bool
    run: str
    study_digest: str
    method: str
    backend: str
    protected: bool
    delta: float | None
    unit: str
    noise: str | None
    entries: int
    sites: dict[str, SiteTraffic]
    about_the_target: list[str]
    fingerprints: dict[str, str]
    throwaway_keys: dict[str, str]
    signed_nothing: list[str]
    model: AttestedModel | None
    notes: list[str]
    warnings: list[str]
