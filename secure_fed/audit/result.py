"""The result of an audit. The attributes of these records are the keys of `audit --json`."""

from msgspec import Struct

from secure_fed.ledger.entries import TargetStep
from secure_fed.text import counted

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


class SiteChecks(Struct, frozen=True):
    """What one site's ledger says that it checked.

    Attributes:
        totals: The totals that it checked against their tags.
        broadcasts: The broadcasts that it worked out for itself.
        final_model: Whether it worked out the final model before it signed.
        refused_totals: How often it refused a total.
        target_steps: The size of each of the coordinator's steps on the target.
    """

    totals: int
    broadcasts: int
    final_model: bool
    refused_totals: int
    target_steps: list[TargetStep]

    def in_words(self) -> str:
        """Return these figures as sentences."""
        text = f"It checked {counted(self.totals, 'total')}"
        if self.broadcasts:
            text += f", and replayed {counted(self.broadcasts, 'broadcast')}"
            text += " and the final model" * self.final_model
        text += "." + " It refused a total." * bool(self.refused_totals)
        if steps := self.target_steps:
            text += (
                f" It could only measure {counted(len(steps), 'step')} on the target. The largest "
                f"moved the model by {max(step.share for step in steps):.2g} of its norm."
            )
        return text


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
    checks: SiteChecks | None  # Only the site's own ledger can tell this.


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
    checked: list[str]
    not_checked: list[str]
    fingerprints: dict[str, str]
    throwaway_keys: dict[str, str]
    signed_nothing: list[str]
    model: AttestedModel | None
    notes: list[str]
    warnings: list[str]
