"""The methods that a study can name: the built-in ones, and those from outside."""

import re
import sys
from collections.abc import Collection
from dataclasses import fields
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from pkgutil import resolve_name

from secure_fed.errors import InputError
from secure_fed.plan.analysis import Analysis
from secure_fed.plan.declaration import Declaration, DeclarationError, Options
from secure_fed.plan.method import Method
from secure_fed.study.keys.analyses import COMPOSITE
from secure_fed.study.keys.settings import Settings

GROUP = "secure_fed.methods"

BUILT_IN = {
    "copa": "secure_fed.methods.copa:COPA",
    "copa-dg": "secure_fed.methods.copa:COPA_DG",
    "gala": "secure_fed.methods.gala:GALA",
    "fedavg": "secure_fed.methods.fedavg:FEDAVG",
    "centroids": "secure_fed.methods.centroids:CENTROIDS",
    "fedsgd": "secure_fed.methods.fedsgd:FEDSGD",
    "statistics": "secure_fed.analyses.views:STATISTICS",
    "glm": "secure_fed.analyses.views:GLM",
    "cox": "secure_fed.analyses.views:COX",
    COMPOSITE: "secure_fed.analyses.composite:ANALYSES",
}
BASELINE = "fedavg"  # sweeps and the demo compare the others with it
WITH_TARGET, WITHOUT_TARGET = "copa", "copa-dg"  # for a study that names no method

_NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")

_registered: dict[str, Declaration] = {}


def register_method(method: Declaration) -> None:
    """Let studies in this process name a method. Registering the same one again does nothing.

    Args:
        method: The method's declaration.

    Raises:
        InputError: If its name, or the name of its section, is invalid or is already taken.
    """
    if _registered.get(method.name) != (method := _of_its_kind(method)):
        if method.name in BUILT_IN or method.name in _registered:
            raise DeclarationError(method.name, "another method has that name; choose a new one")
        _check_names(method)
        _registered[method.name] = method


def built_in(name: str) -> Declaration | None:
    """Return the built-in method of this name, or None. No outside code is loaded."""
    return resolve_name(BUILT_IN[name]) if name in BUILT_IN else None


def at_hand() -> list[Declaration]:
    """Return the built-in methods, and those that were registered from Python."""
    named = (built_in(name) for name in BUILT_IN if name != COMPOSITE)  # `[[analyses]]` choose that
    return [*filter(None, named), *_registered.values()]


def _entry_points() -> EntryPoints:
    """Scan the installed packages, which is slow, only if the import path has changed."""
    return _scan(
        tuple((path, path.stat().st_mtime_ns) for path in map(Path, sys.path) if path.exists())
    )


@lru_cache(maxsize=1)
def _scan(import_path: object) -> EntryPoints:
    return entry_points(group=GROUP)


def installed() -> set[str]:
    """Return the names of the installed entry points, without loading any."""
    return {point.name for point in _entry_points()}


def needs_loading(name: object) -> bool:
    """Return whether `find_method` would import an installed package's code."""
    return isinstance(name, str) and name not in (*BUILT_IN, *_registered) and name in installed()


def find_method(name: object) -> Declaration:
    """Return the method that the user's own study names. This may import an entry point."""
    if name == COMPOSITE and (composite := built_in(COMPOSITE)):
        return composite
    known = {method.name: method for method in at_hand()}
    if not isinstance(name, str) or name not in (*known, *installed()):
        raise InputError(
            f"method is {name!r:.60}; use one of {', '.join(sorted({*known, *installed()}))}, or "
            "install or register the method that has that name"
        )
    points = _entry_points().select(name=name)
    if len(points) > 1 or (points and name in BUILT_IN):
        homes = ", ".join(sorted(point.value for point in points))
        raise DeclarationError(name, f"several methods have that name ({homes}); uninstall one")
    if name in known:
        return known[name]
    try:
        method = points[name].load()
    except (ImportError, AttributeError) as error:
        raise DeclarationError(name, f"it cannot be loaded ({error}); reinstall it") from None
    if not isinstance(method, Declaration) or method.name != name:
        raise DeclarationError(
            name, f"{points[name].value} is not a Method of that name; correct it"
        )
    _check_names(method)
    return _of_its_kind(method)


def _of_its_kind(declared: Declaration) -> Declaration:
    """Return the analysis that a user's `Method(..., network=False)` stands for."""
    if isinstance(declared, Method) and not declared.network:
        return Analysis(**{each.name: getattr(declared, each.name) for each in fields(Declaration)})
    return declared


def title_of(name: str) -> str:
    """Return a method's title for a report, or its name if the method is not available."""
    method = built_in(name) or _registered.get(name)
    return (method and method.title) or name


def _check_names(method: Declaration) -> None:
    key = method.options_key
    if not (_NAME.fullmatch(method.name) and _NAME.fullmatch(key)):
        problem = "a name has up to 40 small letters, digits and hyphens; rename it"
        raise DeclarationError(repr(method.name), problem)
    taken: Collection[str] = {
        "plan",
        *Settings.model_fields,
        *dir(Settings),
        *(other.options_key for other in at_hand() if other.options is not method.options),
    }
    if method.options is not Options and key in taken:
        raise DeclarationError(method.name, f"a study has a section {key} already; set section")
