"""Find a user's code by name: an installed entry point, or an object given to this process.

A name is never a module's path, so a study can reach only what was installed for this purpose.
A name from the user's own study goes to `find`. One from a model file or a log, which a stranger
may have written, must pass `admit` first.
"""

import shlex
from collections.abc import Collection, Mapping
from importlib.metadata import entry_points
from typing import Any

from secure_fed.errors import InputError

GROUP = "secure_fed.plugins"
_GIVEN = "python:"
_KEYS = {"extractor", "reader", "strong_view", "dataset"}

_given: dict[str, Any] = {}
_found: set[tuple[str, str]] = set()  # (name, key) of the entry points that studies have loaded


def name_of(thing: Any) -> str:
    """Return a name under which `find` gives this very object while the process lives."""
    base = name = _GIVEN + getattr(thing, "__qualname__", type(thing).__qualname__)
    number = 1
    while _given.setdefault(name, thing) is not thing:
        number += 1
        name = f"{base} {number}"
    return name


def with_names(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return a study's keys, nested or dotted, with each Python object replaced by a name."""

    def named(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return with_names(value)
        is_code = callable(value) or hasattr(value, "__getitem__") or hasattr(value, "__iter__")
        wanted = str(key).rpartition(".")[2] in _KEYS and not isinstance(value, str)
        return name_of(value) if wanted and is_code else value

    return {key: named(key, value) for key, value in document.items()}


def find(name: str, key: str) -> Any:
    """Return the object that the user's own study names for `key`. This may import a module."""
    if name in _given:
        return _given[name]
    thing = _load(name, key)
    _found.add((name, key))
    return thing


def given(name: object) -> Any:
    """Return the object that this process gave under this name, or None. It imports nothing."""
    return _given.get(name) if isinstance(name, str) else None


def is_allowed(name: str, key: str, allowed: Collection[str]) -> bool:
    """Return whether the code is this package's own, or the user has asked for it here."""
    if name.startswith(_GIVEN):
        return name in _given
    if name in allowed or (name, key) in _found:
        return True
    homes = {point.module.partition(".")[0] for point in entry_points(group=GROUP, name=name)}
    return homes == {"secure_fed"}


def admit(name: str, key: str, allowed: Collection[str], source: str) -> str:
    """Load the code that the file `source` names, if it is allowed. Return a name for `find`."""
    if name in _given:
        return name
    if not name.startswith(_GIVEN) and not is_allowed(name, key, allowed):
        raise InputError(
            f"{source} names the code {name!r} as {key}; if you have installed it and trust it, "
            f"allow it with --plugin {shlex.quote(name)}, or load_model(plugins=[{name!r}])"
        )
    return name_of(_load(name, key))


def _load(name: str, key: str) -> Any:
    if name.startswith(_GIVEN):
        raise InputError(
            f"{key} is {name}, an object of another Python process; give it again, as with "
            f"load_model(extractor=), or install it as an entry point in the group {GROUP}"
        )
    found = entry_points(group=GROUP, name=name)
    if len(found) != 1:
        raise InputError(
            f"{key} is {name!r}, and {len(found) or 'no'} installed packages offer that entry "
            f"point in the group {GROUP}; install exactly one that does"
        )
    try:
        return found[name].load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"{key} {name!r} cannot be loaded ({error}); reinstall it") from None
