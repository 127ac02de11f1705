"""Studies and policies of format 1, whose keys had other names.

A file that states no format is read as one of format 1. A key that it leaves out takes today's
default.
"""

from collections.abc import MutableMapping, MutableSequence
from typing import Any

Keys = MutableMapping[str, Any]

PHASES = {
    "keys": "advertise keys",
    "shares": "share keys",
    "upload": "masked input",
    "survivors": "consistency check",
    "open": "unmasking",
}
_FORMAT = 2  # the format that these functions upgrade to


def is_earlier_file(document: Keys) -> bool:
    """Return whether a study or a policy may have the earlier names."""
    return bool(document.get("format", 1) == 1)


def rename_study_keys(study: Keys) -> None:
    """Give an earlier study's keys today's names, in place. Its `format` stays as it is."""
    if not is_earlier_file(study):
        return
    _rename(study.get("deployment"), "leg_seconds", "phase_seconds")
    dropouts = _section(study, "simulation").get("dropouts")
    for dropout in dropouts if isinstance(dropouts, MutableSequence) else ():
        _rename(dropout, "leg", "phase")
        if isinstance(dropout, MutableMapping) and str(dropout.get("phase")) in PHASES:
            dropout["phase"] = PHASES[dropout["phase"]]
    # Each of two methods had its own key. The study's own method decides, and else the stricter.
    sections = {name: _section(study, name) for name in ("statistics", "cox")}
    cells = {name: keys.pop("min_cell") for name, keys in sections.items() if "min_cell" in keys}
    if cells and isinstance(study.setdefault("privacy", {}), MutableMapping):
        stricter = max(cells.values(), key=lambda cell: cell if isinstance(cell, int) else 0)
        study["privacy"].setdefault("min_cell", cells.get(str(study.get("method")), stricter))
    if study.get("statistics") == {}:  # min_cell was that section's only key
        del study["statistics"]


def upgrade_study(study: Keys) -> None:
    """Bring a study to today's format, in place."""
    rename_study_keys(study)
    if is_earlier_file(study):
        study["format"] = _FORMAT


def upgrade_policy(policy: Keys) -> None:
    """Bring a site's policy to today's format, in place."""
    if is_earlier_file(policy):
        _rename(policy, "releases", "steps")
        policy["format"] = _FORMAT


def _section(document: Keys, name: str) -> Keys:
    section = document.get(name)
    return section if isinstance(section, MutableMapping) else {}


def _rename(section: object, old: str, new: str) -> None:
    """Rename a key. A section that has both names keeps both, and is later refused."""
    if isinstance(section, MutableMapping) and old in section and new not in section:
        section[new] = section.pop(old)
