"""Users' own code, by name: an installed entry point, or an object given to this process.

A name is never a module's path, so a study can reach only what was installed for this purpose.
"""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from secure_fed.errors import InputError

GROUP = "secure_fed.plugins"
_GIVEN = "python:"
_KEYS = {"extractor", "reader", "strong_view", "dataset"}

_given: dict[str, Any] = {}


def name_of(thing: Any) -> str:
    """A name under which `find` returns this very object, for as long as the process lives."""
    base = name = _GIVEN + getattr(thing, "__qualname__", type(thing).__qualname__)
    number = 1
    while _given.setdefault(name, thing) is not thing:
        number += 1
        name = f"{base} {number}"
    return name


def with_names(document: Mapping[str, Any]) -> dict[str, Any]:
    """A study's keys, nested or dotted, with each Python object's name in its place."""

    def named(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return with_names(value)
        is_code = callable(value) or hasattr(value, "__getitem__") or hasattr(value, "__iter__")
        wanted = str(key).rpartition(".")[2] in _KEYS and not isinstance(value, str)
        return name_of(value) if wanted and is_code else value

    return {key: named(key, value) for key, value in document.items()}


def find(name: str, key: str) -> Any:
    if name in _given:
        return _given[name]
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
