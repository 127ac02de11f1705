"""What a site was left with when its run ended. It needs no torch."""

from pathlib import Path
from typing import NamedTuple

from secure_fed.clients.run_store import read_site_progress
from secure_fed.plan.early_end import early_end_in_words
from secure_fed.plan.model_file import FORMAT
from secure_fed.plan.plan import Plan
from secure_fed.plan.published import Published
from secure_fed.storage import MODEL_FILE, open_tensors


class SiteEnding(NamedTuple):
    """Whether the site has a model or tables, and a line for each thing that is missing."""

    has_result: bool
    problems: list[str]


def read_ending(folder: Path, plan: Plan) -> SiteEnding:
    """Read the ending from the site's store and its model. A simulated site keeps no model."""
    progress = read_site_progress(folder)
    early = progress.early_end
    problems = [early_end_in_words(plan, early, progress.signers)] if early else []
    if not (folder / MODEL_FILE).exists():
        return SiteEnding(False, problems)
    with open_tensors(folder / MODEL_FILE, FORMAT, "np") as (file, notes):
        published = Published.in_notes(notes)
        return SiteEnding(bool(file.keys() or published.results), [*problems, *published.problems])
