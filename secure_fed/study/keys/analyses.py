"""One table of a study's `[[analyses]]`. `docs/reference/analysis-plans.md` explains its keys."""

import re
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from secure_fed.study.keys.section import KeySection, Positive

COMPOSITE = "analyses"  # both the key, and the method of a study that has it
MAX_ANALYSES = 50
METHODS = ("statistics", "glm", "cox")
TAKEN_NAMES = ("coordinator", "sites")  # a run's folder has those already


def is_analysis_name(name: str) -> bool:
    """Return whether an analysis may have this name, which also names a folder in the run's."""
    return bool(re.fullmatch(r"\w([\w -]{0,38}\w)?", name)) and name.casefold() not in TAKEN_NAMES


class AnalysisKeys(KeySection):
    """The keys that place an analysis among the others. Its own study checks all the rest."""

    model_config = ConfigDict(extra="allow")

    name: str
    method: Literal["statistics", "glm", "cox"]
    title: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    where: str | None = None
    weights: str | None = None
    share: Positive | None = None
