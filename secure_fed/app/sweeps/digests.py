"""Digests of a sweep's data, by which it notices a change between one run and the next."""

from pathlib import Path

from secure_fed.data.npz_file import Split
from secure_fed.data.read import read
from secure_fed.data.rows import Labels
from secure_fed.errors import Problems
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.study import Study

# "site NAME", "the target" or "the evaluation set" -> its digest; None if no two readings agree
Digests = dict[str, str | None]
_Source = tuple[Path | str, Data, Labels, Split]


def digests_of(study: Study) -> Digests:
    """Reads all of the study's data, as a simulation would."""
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
    """Whose data has changed, come or gone."""
    return [
        key
        for key in before | now
        if key not in before
        or key not in now
        or (before[key] and now[key] and before[key] != now[key])
    ]


def changed_since(before: Digests, study: Study) -> list[str]:
    """Whose data, read again, does not have its digest."""
    sources = _sources(study).items()
    return [key for key, at in sources if before.get(key) and read(*at).digest() != before[key]]


def _sources(study: Study) -> dict[str, _Source]:
    settings = study.compiled.settings  # not its plan, for which this machine may lack the code
    sources: dict[str, _Source] = {
        f"site {name}": (site.source, site.reading(settings.data), "required", "train")
        for name, site in settings.sites.items()
        if site.source
    }
    if settings.target and settings.target.source:
        sources["the target"] = settings.target.source, settings.data, "optional", "train"
    if settings.evaluation.source:
        sources["the evaluation set"] = (
            settings.evaluation.source,
            settings.data,
            "required",
            "test",
        )
    return sources
