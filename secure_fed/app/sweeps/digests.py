"""Compute digests of a sweep's data, so that a change between two of its runs is noticed."""

from pathlib import Path

from secure_fed.data.npz_file import Split
from secure_fed.data.read import read
from secure_fed.data.rows import Labels
from secure_fed.errors import Problems
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.study import Study

# The keys are "site NAME", "the target" and "the evaluation set". None marks data that is random.
Digests = dict[str, str | None]
_Source = tuple[Path | str, Data, Labels, Split]


def digests_of(study: Study) -> Digests:
    """Read all of the study's data, as a simulation would, and return its digests."""
    problems, digests = Problems(), Digests()
    for key, source in _sources(study).items():
        with problems.gather(f"{key}: "):
            digests[key] = read(*source).digest()
            # A user's Dataset may crop or shuffle at random.
            is_users = isinstance(source[0], str) or source[1].reader
            if is_users and read(*source).digest() != digests[key]:
                digests[key] = None
    problems.raise_any()
    return digests


def differing(before: Digests, now: Digests) -> list[str]:
    """Return the keys whose data has changed, been added or been removed."""
    return [
        key
        for key in before | now
        if key not in before
        or key not in now
        or (before[key] and now[key] and before[key] != now[key])
    ]


def changed_since(before: Digests, study: Study) -> list[str]:
    """Read the study's data again, and return the keys whose digest is no longer the same."""
    sources = _sources(study).items()
    return [key for key, at in sources if before.get(key) and read(*at).digest() != before[key]]


def _sources(study: Study) -> dict[str, _Source]:
    settings = study.compiled.settings  # Its plan may need code that this machine lacks.
    sources: dict[str, _Source] = {
        f"site {name}": (site.source, site.reading(settings.data), "required", "train")
        for name, site in settings.sites.items()
        if site.source
    }
    if settings.target and settings.target.source:
        sources["the target"] = settings.target.source, settings.data, "optional", "train"
    if settings.evaluation.source:
        source = settings.evaluation.source
        sources["the evaluation set"] = source, settings.data, "required", "test"
    return sources
