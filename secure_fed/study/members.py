"""Turn each table of `[[analyses]]` into a study of its own, and check how they fit together."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Protocol

from secure_fed.errors import InputError, Problems
from secure_fed.plan import registry
from secure_fed.plan.members import Member, about, source_of
from secure_fed.plan.terms import Terms
from secure_fed.study.keys.analyses import (
    COMPOSITE,
    METHODS,
    TAKEN_NAMES,
    AnalysisKeys,
    is_analysis_name,
)
from secure_fed.study.keys.draft import Document
from secure_fed.study.keys.settings import Settings
from secure_fed.study.keys.spelling import doubles, normalise
from secure_fed.study.resolved import Resolved

_SHARED = ("format", "data", "sites", "aggregation", "privacy")
_AT_THE_TOP = ("formula", "weighting", "rounds")  # of a study of one analysis
_CHOOSE_TERMS = ("columns", "interactions", "reference", "family")


class _Validate(Protocol):
    def __call__(self, document: Document, *, earlier: Terms | None) -> Resolved: ...


def as_composite(document: Document) -> Document:
    """Return a study that has `[[analyses]]` under their method. Its own is their default."""
    method, tables = document.get("method", COMPOSITE), document.get(COMPOSITE)
    if method not in (COMPOSITE, *METHODS):
        raise InputError(
            f"method is {method!r:.60}, but the study has [[analyses]], which train no model; "
            "remove one or the other"
        )
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        raise InputError(
            "analyses is not a list of tables; begin each analysis with the line [[analyses]], and "
            "give it a name and a method"
        )
    for key in (key for key in ("formula", "weights", "weighting") if key in document):
        raise InputError(f"{key} is set for the whole study; move it under one of its [[analyses]]")
    default = {} if method == COMPOSITE else {"method": method}
    return document | {"method": COMPOSITE, COMPOSITE: [default | table for table in tables]}


def members_of(settings: Settings, document: Document, validate: _Validate) -> tuple[Member, ...]:
    """Compile each analysis. Raise `InputError`, with a line that names each one that is wrong."""
    everyone, problems, members = settings.analyses or [], Problems(), dict[str, Member]()
    if found := [*_name_problems(everyone)] or [*_weight_problems(everyone, settings)]:
        raise InputError(*found)
    for keys in sorted(everyone, key=lambda keys: len(_chain(keys, everyone))):
        if (source := source_of(keys, everyone)) and source not in members:
            continue  # the fault in that one has been reported
        try:
            earlier = members[source].plan if source else None
            plan = validate(_document(keys, document), earlier=earlier).plan
            members[keys.name] = Member(keys, plan, source)
        except InputError as error:
            for line in error.problems:
                problems.add(about(keys, line))
    problems.raise_any()
    return tuple(members[keys.name] for keys in everyone)


def _name_problems(everyone: Sequence[AnalysisKeys]) -> Iterator[str]:
    for name in (keys.name for keys in everyone):
        if not is_analysis_name(name):
            yield (
                f"{name!r:.60} cannot name an analysis; use up to 40 letters, digits, spaces and "
                f"hyphens, and neither {' nor '.join(map(repr, TAKEN_NAMES))}"
            )
    yield from doubles(COMPOSITE, [normalise(keys.name) for keys in everyone])


def _chain(keys: AnalysisKeys, everyone: Sequence[AnalysisKeys]) -> list[str]:
    """Return its name, that of the source of its weights, and so on, up to any repeat."""
    chain, by_name = [keys.name], {each.name: each for each in everyone}
    while len(set(chain)) == len(chain) and (source := source_of(by_name[chain[-1]], everyone)):
        chain.append(source)
    return chain


def _weight_problems(everyone: Sequence[AnalysisKeys], settings: Settings) -> Iterator[str]:
    columns, in_circles = set(map(normalise, settings.data.columns)), set[str]()
    for keys in everyone:
        _, *sources = chain = _chain(keys, everyone)
        if sources and normalise(sources[0]) in columns:
            problem = f"weights names {sources[0]!r}, which is both a column and an analysis"
            yield about(keys, f"{problem}; rename the analysis")
        elif keys.name in sources and keys.name not in in_circles:
            in_circles |= set(chain)
            yield about(
                keys,
                f"its weights go round in a circle ({' from '.join(map(repr, chain))}); remove "
                "weights from the analysis that is to be fitted first",
            )


def _document(keys: AnalysisKeys, document: Document) -> Document:
    """Return the study of one analysis. The study's `[glm]` or `[cox]` gives it its defaults."""
    own, method = dict(keys.model_extra or {}), registry.find_method(keys.method)
    if found := list(_unknown_keys(own, [*_AT_THE_TOP, *method.options.model_fields])):
        raise InputError(*found)
    shared = ("rounds",) if method.formula else ()  # Table 1 takes the rounds that it needs
    study = {key: document[key] for key in (*_SHARED, *shared) if key in document}
    study |= {key: own.pop(key) for key in _AT_THE_TOP if key in own}
    conditions = [each for each in (document.get("where"), keys.where) if each is not None]
    if conditions:
        study["where"] = " & ".join(f"({c})" if len(conditions) > 1 else c for c in conditions)
    if keys.weights is not None:
        study["weights"] = keys.weights
    left_out = _CHOOSE_TERMS if "formula" in study else ()
    section = {k: v for k, v in document.get(keys.method, {}).items() if k not in left_out} | own
    return study | {"method": keys.method} | ({keys.method: section} if section else {})


def _unknown_keys(own: Document, allowed: Sequence[str]) -> Iterator[str]:
    known = [*AnalysisKeys.model_fields, *allowed]
    for key in (key for key in own if key not in known):
        close = difflib.get_close_matches(key.lower(), known, n=1)
        fix = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
        yield f"{key!r:.60} is not a key of its method; {fix}"
