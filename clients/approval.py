"""An operator's approval: of one study, for one run, kept in the site's folder for that run.

A second run needs the operator again, since repeating a run with one site absent exposes it.
"""

from dataclasses import replace
from pathlib import Path

from secure_fed.errors import InputError
from secure_fed.storage import is_unused, locked, read_json, write_json
from secure_fed.study.binding import RUN_FILE, Binding
from secure_fed.study.settings import Settings

FORMAT = 1


def find_approval(folder: Path, name: str, settings: Settings) -> Binding | None:
    """The approval that `folder` already holds for this study; None if the folder is new."""
    if is_unused(folder):
        return None
    path = folder / RUN_FILE
    if not path.is_file() or (binding := Binding.read(path)).party != name:
        raise InputError(f"{folder} already exists, and is not {name}'s run; choose another --out")
    if changed := binding.changes(settings):
        raise InputError(
            f"the study has changed in {', '.join(changed)} since it was approved for {folder}; "
            "restore it, or approve the new one with another --out"
        )
    return binding


def bind_to_run(folder: Path, home: Path, run: str) -> Binding:
    """Spend the approval on `run`. `home` is the identity's folder, which lists the runs joined."""
    binding = Binding.read(folder / RUN_FILE)
    if binding.run == run:
        return binding
    if binding.run is not None:
        raise InputError(
            f"the approval in {folder} was spent on run {binding.run}, and the coordinator offers "
            f"a second run, {run}; if you agree to it, approve again with another --out"
        )
    # From a second folder, or an emptied one, the site would not know what it had answered.
    marker = home / "runs" / f"{run}.json"
    with locked(marker.parent, wait=True):
        if not marker.exists():
            joined = {"format": FORMAT, "folder": str(folder.resolve()), "approval": binding.nonce}
            write_json(marker, joined)
        joined = read_json(marker, FORMAT)
    if joined["approval"] != binding.nonce:
        raise InputError(
            f"this identity has already joined run {run} from {joined['folder']}; "
            "stop any other process, and give that folder, as it was, as --out"
        )
    binding = replace(binding, run=run)
    binding.write(folder / RUN_FILE)
    return binding
