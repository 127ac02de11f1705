"""The analyses of a study that has `[[analyses]]`. Each is a member, with a plan of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from secure_fed.study.keys.analyses import AnalysisKeys
from secure_fed.study.keys.spelling import normalise

if TYPE_CHECKING:
    from secure_fed.plan.plan import Plan


@dataclass(frozen=True)
class Member:
    """One analysis of several.

    Attributes:
        keys: Its table in the study.
        plan: The plan that it would have as a study by itself. Its steps are joined to the others'.
        source: The name of the analysis whose fit gives its weights, if one does.
    """

    keys: AnalysisKeys
    plan: "Plan"
    source: str | None

    @property
    def name(self) -> str:
        """Its name, which is also that of its folder of results."""
        return self.keys.name

    @property
    def title(self) -> str:
        """Its heading in a report."""
        return self.keys.title or self.name

    @property
    def prefix(self) -> str:
        """What the names of its summands, fields and releases begin with, in the joint plan."""
        return f"{self.name}/"

    def about(self, line: str) -> str:
        """Return a message of its method, with its name in front and in the keys that it names."""
        return about(self.keys, line)


def about(keys: AnalysisKeys, line: str) -> str:
    """Return a message that names an analysis, and gives its method's keys as its own."""
    own = f" {line}".replace(f" {keys.method}.", f" analyses.{keys.name}.")
    return f"analysis {keys.name!r}:{own}"


def source_of(keys: AnalysisKeys, everyone: Sequence[AnalysisKeys]) -> str | None:
    """Return the name of the analysis that this one's `weights` names, if it names one."""
    named = (k.name for k in everyone if normalise(k.name) == normalise(keys.weights or ""))
    return next(named, None)
