"""Validate a study, and put everything that is wrong with it into plain lines."""

import copy
import difflib
import re
import typing
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import ErrorDetails

from secure_fed.errors import InputError
from secure_fed.plan import registry
from secure_fed.plan.analysis import Composite
from secure_fed.plan.declaration import Declaration, Options
from secure_fed.plan.method import Method
from secure_fed.plan.terms import Terms
from secure_fed.plan.view import AnalysisView
from secure_fed.protocols.backend import least_threshold
from secure_fed.protocols.backends import BACKENDS, DEFAULT
from secure_fed.protocols.messages import COORDINATOR, MAX_SITES, MIN_SITES
from secure_fed.study.defaults import method_name, with_defaults
from secure_fed.study.keys.analyses import COMPOSITE
from secure_fed.study.keys.data_keys import Data, data_conflicts
from secure_fed.study.keys.draft import Document, Draft, lookup
from secure_fed.study.keys.settings import FORMAT, ModelKeys, Settings
from secure_fed.study.keys.spelling import doubles
from secure_fed.study.members import as_composite, members_of
from secure_fed.study.resolved import Resolved
from secure_fed.study.view_compiler import compile_view
from secure_fed.tasks import DEFAULT_TASK, task_of

SITE_NAME = re.compile(r"\w([\w .-]{0,62}\w)?")  # it also names the site's folder
_OF_A_VIEW = ("formula", "where", "weights")


def validate(
    document: Document, method: Declaration | None = None, earlier: Terms | None = None
) -> Resolved:
    """Check a study, under `method` if one is given. Raise `InputError` with every problem.

    `earlier` is the plan of the analysis that the study's `weights` names, if it names one.
    """
    if isinstance(document.get("format"), int) and document["format"] > FORMAT:
        raise InputError(f"format is {document['format']}, newer than {FORMAT}; upgrade secure-fed")
    if COMPOSITE in document or document.get("method") == COMPOSITE:
        document = as_composite(document)
    problems = list(_roster_problems(document.get("sites")))
    try:
        method = method or registry.find_method(method_name(document))
    except InputError as error:  # the other keys are checked all the same
        problems += error.problems
        method = registry.find_method(registry.BASELINE)
        document = document | {"method": method.name}
    checker = _Checker(document, method)
    try:
        settings = checker.filled(document)
    except ValidationError as error:
        problems += [
            explain(details, checker.schema, "study")
            for details in error.errors()
            if not _is_copied_default(document, details)
        ]
        raise InputError(*problems, *checker.other_problems(document, error)) from None
    view = None
    try:
        if not any(data_conflicts(_labelled(settings))):
            view = compile_view(settings, method, earlier)
        problems += _conflicts(_through(view, settings, method), method, _labelled(settings))
    except InputError as error:
        problems += error.problems
    if problems:
        raise InputError(*problems)
    if isinstance(method, Composite):
        members = members_of(settings, document, validate)
        settings = settings.model_copy(update={"rounds": method.most_rounds(members)})
        return Resolved(settings, method, view, members)
    return Resolved(settings, method, view)


def _labelled(settings: Settings) -> Data:
    """Return the `[data]` to check. It needs no label if a formula names the outcome."""
    data = settings.data
    has_formula = settings.formula is not None or settings.analyses
    if not has_formula or data.label_columns or data.classes or data.label_range:
        return data
    stand_in = {"task": DEFAULT_TASK, "label": "~", "classes": ["0", "1"], "time_bins": []}
    return data.model_copy(update=stand_in)


def _through(view: AnalysisView | None, settings: Settings, method: Declaration) -> Settings:
    """Return the settings as the method sees them."""
    if view is None:
        return settings
    seen: dict[str, Any] = {"data": view.data_of(settings.data)}
    if options := getattr(settings, method.options_key, None):
        seen[method.options_key] = view.options_of(options)
    return settings.model_copy(update=seen)


def as_stored(keys: Document, method: Declaration) -> Resolved:
    """Return the settings of a stored plan, checking only what the protocol needs of them.

    A key that the plan lacks was not used, so today's default can stand in for it.
    """
    kept = {k: v for k, v in keys.items() if k in Settings.model_fields}
    if method.options is not Options:
        kept[method.options_key] = keys.get(method.options_key, {})
    settings = _Checker(kept, method).filled(kept)
    if "model" in keys:  # here an absent key means None, whatever its default has become
        settings = settings.model_copy(update={"model": ModelKeys(**keys["model"])})
    if problems := [*_roster_problems(keys["sites"]), *_threshold_conflicts(settings)]:
        raise InputError(*problems)
    return Resolved(settings, method)


class _Checker:
    """Validates a study, which may keep other methods' sections so that `--set method=` works."""

    def __init__(self, document: Document, method: Declaration) -> None:
        self._method = method
        self._others = [other for other in registry.at_hand() if other.options_key in document]
        sections = {
            m.options_key: m.options for m in (*self._others, method) if m.options is not Options
        }
        self.schema = _schema(tuple(sections.items()))
        self._empty: Document = {name: {} for name in sections}
        unknown = document.keys() - self.schema.model_fields.keys()
        self._unread = unknown and unknown & registry.installed()  # reading would load their code

    def filled(self, document: Document) -> Settings:
        read = self._empty | {k: value for k, value in document.items() if k not in self._unread}
        return self.schema.model_validate(with_defaults(read, self._method, self._others))

    def other_problems(self, document: Document, error: ValidationError) -> list[str]:
        """Return the conflicts among the valid keys, if those make a study by themselves."""
        rest = copy.deepcopy(document)
        for details in error.errors():
            *parents, key = map(str, details["loc"])
            if isinstance(section := lookup(rest, *parents), dict):
                section.pop(key, None)
        try:
            settings = self.filled(rest)
            if settings.formula is not None:  # the other keys are checked against its table
                return []
            return list(_conflicts(settings, self._method, settings.data))
        except ValidationError:
            return []


@cache
def _schema(sections: tuple[tuple[str, type[Options]], ...]) -> type[Settings]:
    fields: dict[str, Any] = {name: (options, ...) for name, options in sections}
    return create_model("Settings", __base__=Settings, **fields)


def _is_copied_default(document: Document, details: ErrorDetails) -> bool:
    """Return whether the error is in a default that was copied from another wrong key."""
    location = tuple(map(str, details["loc"]))
    return location[-1].startswith("target_") and lookup(document, *location) is None


def explain(details: ErrorDetails, schema: type[BaseModel], what: str) -> str:
    """Turn one of pydantic's errors into a line that gives the key, the fault and the fix."""
    key = ".".join(map(str, details["loc"]))
    match details["type"]:
        case "extra_forbidden":
            known = _keys_beside(details["loc"], schema)
            close = difflib.get_close_matches(str(details["loc"][-1]).lower(), known, n=1)
            fix = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
            if details["loc"][-1] in _OF_A_VIEW and details["loc"][-1] in schema.model_fields:
                fix = f"move {details['loc'][-1]} to the top of the file, above the first [section]"
            return f"{key} is not a key of a {what}; {fix}"
        case "missing":
            return f"{key} is missing; add it (`secure-fed init` drafts a whole study)"
        case "model_type" | "dict_type":
            return f"{key} is {details['input']!r:.60}; it should be a section, [{key}]"
        case _:
            fix = re.sub(r"^(Input|List|Dictionary) ", "it ", details["msg"])
            return f"{key} is {details['input']!r:.60}; {fix}"


def _keys_beside(location: tuple[int | str, ...], section: type[BaseModel]) -> list[str]:
    skip = False  # a site's name, a column's name or a list index comes next
    for part in location[:-1]:
        if skip:
            skip = False
            continue
        kind = section.model_fields[str(part)].annotation
        skip = typing.get_origin(kind) in (dict, list)
        options = (kind, *typing.get_args(kind))
        section = next(o for o in options if isinstance(o, type) and issubclass(o, BaseModel))
    return list(section.model_fields)


def _roster_problems(sites: object) -> Iterator[str]:
    if not isinstance(sites, dict):
        return
    if len(sites) < MIN_SITES:
        yield (
            f"sites has {len(sites)}, and a sum of fewer than three would expose each site; "
            f"name at least {MIN_SITES} sites"
        )
    if len(sites) > MAX_SITES:
        yield f"sites has {len(sites)}; name at most {MAX_SITES}"
    for name in sites:
        if not SITE_NAME.fullmatch(name) or name.casefold() == COORDINATOR:
            yield (
                f"{name!r} cannot name a site; use up to 64 letters, digits, spaces, dots and "
                f"hyphens, and not {COORDINATOR!r}"
            )
    yield from doubles("sites", [name.casefold() for name in sites])


def _threshold_conflicts(settings: Settings) -> Iterator[str]:
    sites, threshold = len(settings.sites), settings.aggregation.threshold
    if sites >= MIN_SITES and not least_threshold(sites) <= threshold <= sites:
        yield (
            f"aggregation.threshold is {threshold}; with {sites} sites it should be from "
            f"{least_threshold(sites)} to {sites}"
        )


def _conflicts(settings: Settings, method: Declaration, declared: Data) -> Iterator[str]:
    yield from _threshold_conflicts(settings)
    yield from _method_conflicts(settings, method)
    yield from _target_conflicts(settings, method)
    yield from method.study_conflicts(settings)
    yield from _noise_conflicts(settings, method)
    for dropout in settings.simulation.dropouts:
        if dropout.site not in settings.sites:
            yield f"simulation.dropouts names {dropout.site!r}, which is not a site; correct it"
    yield from data_conflicts(declared)
    if settings.evaluation.threshold and not task_of(settings.data).has_threshold:
        yield "evaluation.threshold is for two classes or multilabel; remove it"
    for name, site in settings.sites.items():
        if site.epsilon and site.epsilon > (settings.privacy.epsilon or 0):
            yield f"sites.{name}.epsilon may only lower the study's; set privacy.epsilon to no less"


def _target_conflicts(settings: Settings, method: Declaration) -> Iterator[str]:
    if (target := settings.target) is None:
        return
    if target.share and target.private:
        yield "target.share sends the target's rows to the sites, but it is private; choose one"
    elif target.share and target.rows is None:
        yield "target.share needs target.rows, which sizes the sum of scores; set it"
    if target.private and method.needs_target:
        able = [m.name for m in registry.at_hand() if isinstance(m, Method) and not m.needs_target]
        yield (
            f"target.private is set, but method {method.name} broadcasts what it learns from the "
            f"target in each round; use one of {', '.join(able)}, with target.adapt"
        )
    start = settings.model.start
    if target.private and not target.unseen and start and start.saw_target:
        yield (
            "target.private is set, but the start model may have learnt from a target, and it goes "
            "to every site; start from a model that saw none or, if no earlier model was trained "
            "on these rows, set target.unseen = true"
        )


def _noise_conflicts(settings: Settings, method: Declaration) -> Iterator[str]:
    privacy, aggregation = settings.privacy, settings.aggregation
    if privacy.noise != "shared" or not settings.private:
        return
    if not method.supports_shared_noise:
        able = [other.name for other in registry.at_hand() if other.supports_shared_noise]
        yield (
            f"privacy.noise is shared, which is unsound for {method.name}: its sites take local "
            "steps, or work on their noised values, before a sum; set privacy.noise to own, or "
            f"use one of {', '.join(able)}"
        )
    backend = BACKENDS[aggregation.backend]
    if not (backend.protects and backend.is_modular):
        yield (
            f"privacy.noise is shared, but with {backend.name} a party could see an upload, which "
            f"has only a share of the noise; set aggregation.backend to {DEFAULT}"
        )
    if privacy.colluders >= (limit := 2 * aggregation.threshold - len(settings.sites)) > 0:
        yield (
            f"privacy.colluders is {privacy.colluders}, but {limit} colluders can break secure "
            f"aggregation itself at this threshold; give at most {limit - 1}, or raise "
            "aggregation.threshold"
        )


def _method_conflicts(settings: Settings, method: Declaration) -> Iterator[str]:
    name, task = f"method {method.name}", settings.data.task
    if method.needs_target and settings.target is None:
        yield f"{name} adapts to a target; set target.path, or use {registry.WITHOUT_TARGET}"
    if task not in method.tasks:
        able = [other.name for other in registry.at_hand() if task in other.tasks]
        yield f"{name} does not support the task {task}; use one of {', '.join(able)}"
    if settings.data.scaled != method.scales_values:
        yield f"data.scaled follows from the method, and {name} needs the other value; remove it"
    if settings.private and not method.supports_dp:
        yield f"{name} does not support DP; use another method, or remove privacy.epsilon"
    yield from method.conflicts(Draft(settings.model_dump()))
