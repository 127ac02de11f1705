"""Give each regression of a study with `[[analyses]]` a model file in its own folder."""

from pathlib import Path

from secure_fed.learning.tensor_files import in_group, pack, read_tensors
from secure_fed.plan.model_file import FORMAT, model_notes
from secure_fed.plan.plan import Plan
from secure_fed.plan.published import Published
from secure_fed.plan.results import Chapter
from secure_fed.storage import MODEL_FILE, write_bytes


def write_member_models(plan: Plan, folder: Path) -> None:
    """Copy each fit out of the file that the sites signed. One that failed gets no model."""
    if not plan.members:
        return
    tensors, notes = read_tensors(folder / MODEL_FILE, FORMAT, tensors=False)
    results = Published.in_notes(notes).results
    fitted = {each.name for each in results if isinstance(each, Chapter) and not each.problems}
    for member in plan.members:
        own, path = in_group(tensors, member.prefix), folder / member.name / MODEL_FILE
        if own and member.name in fitted and not path.exists():
            write_bytes(path, pack(own, model_notes(member.plan)))
