"""The results of one attack experiment."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

RECOVERED = "correlation of the attacker's estimate with the site's update"
EXACT = 0.99  # the score from which a value counts as recovered


@dataclass(frozen=True)
class Trial:
    """The attack, carried out under one set of protections."""

    against: str
    score: float  # in the finding's `measure`
    refusals: tuple[str, ...] = ()  # the codes with which sites answered
    more: dict[str, Any] = field(default_factory=dict)
    rebuilt: Tensor | None = None  # one row for each of the finding's `originals`
    roc: tuple[list[float], list[float]] | None = None


@dataclass(frozen=True)
class Finding:
    """One attack's trials, each of which succeeds if its score reaches `needed`.

    `control` lacks the defence, `defended` has the study's, and `remedy` adds a further setting.
    """

    name: str
    adversary: str
    attempt: str
    measure: str
    needed: float
    control: Trial
    defended: Trial
    remedy: Trial | None = None
    originals: Tensor | None = field(default=None, kw_only=True)

    @property
    def trials(self) -> dict[str, Trial]:
        remedy = {"remedy": self.remedy} if self.remedy else {}
        return {"control": self.control, "defended": self.defended} | remedy

    def succeeded(self, trial: Trial) -> bool:
        return bool(trial.score >= self.needed)

    def as_json(self) -> dict[str, Any]:
        stopped = self.remedy and self.succeeded(self.defended) and not self.succeeded(self.remedy)
        return {
            "name": self.name,
            "adversary": self.adversary,
            "attempt": self.attempt,
            "criterion": f"{self.measure}: {self.needed:.3g} or more",
            "control_succeeded": self.succeeded(self.control),
            "defended_succeeded": self.succeeded(self.defended),
            "stopped_by": self.remedy.against if self.remedy and stopped else None,
            "figures": {
                arm: {"against": trial.against, "score": trial.score, **trial.more}
                | ({"refusals": list(trial.refusals)} if trial.refusals else {})
                for arm, trial in self.trials.items()
            },
        }


def deviation(
    name: str,
    attempt: str,
    trial: Callable[[str, bool], Trial],
    lax: str,
    real: str,
    measure: str = RECOVERED,
) -> Finding:
    """Try a malicious coordinator on `lax` sites, which lack one rule, and then on `real` ones."""
    control, defended = trial(lax, True), trial(real, False)
    return Finding(name, "malicious coordinator", attempt, measure, EXACT, control, defended)
