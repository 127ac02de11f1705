"""A study as users hold it: a TOML file, plus any keys set on top of it."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from secure_fed.data.memory_file import MemoryFile
from secure_fed.errors import InputError, Problems
from secure_fed.plan import registry
from secure_fed.plan.declaration import Declaration
from secure_fed.plugins import with_names
from secure_fed.study.in_memory import is_party, is_source, with_copies, with_files
from secure_fed.study.keys.analyses import COMPOSITE
from secure_fed.study.keys.draft import Document, lookup
from secure_fed.study.resolved import Resolved
from secure_fed.study.start import resolve
from secure_fed.study.toml_file import parse_toml, read_toml
from secure_fed.upgrade.studies import rename_study_keys, upgrade_study


class Study:
    """A validated study: the settings that all parties agree on before a run.

    `study["training.batch_size"]` gives a key's value, whether it is stated or a default. It raises
    `KeyError` for a key that does not exist. `docs/reference/study.md` lists the keys.

    Args:
        document: The same nested keys as a study file has. Relative paths start at the working
            directory. A DataFrame or `(X, y)` may stand for a path, or for the whole section of
            a site, the target or `evaluation`. The study keeps a copy, and counts its rows.

    Raises:
        InputError: If the study is invalid. The message has a line for each problem.

    Examples:
        >>> data = {"kind": "tensors", "shape": [4], "classes": ["no", "yes"]}
        >>> study = Study({"data": data, "sites": {name: {"rows": 100} for name in "abc"}})
        >>> study["method"], study["aggregation.threshold"]
        ('copa-dg', 3)
    """

    def __init__(self, document: Mapping[str, Any]) -> None:
        self._document = copy.deepcopy(with_names(with_copies(document)))
        _anchor_paths(self._document, Path.cwd())
        upgrade_study(document := copy.deepcopy(self._document))
        self._resolved = resolve(with_files(document))

    @property
    def compiled(self) -> Resolved:
        """The settings with their defaults, and their plan. It is for secure-fed's own modules."""
        return self._resolved

    @property
    def as_written(self) -> Document:
        """A copy of the keys that the study states itself, without any default."""
        return copy.deepcopy(self._document)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> "Study":
        """Read a study from a TOML file.

        Args:
            path: The file. Relative paths in it start at its folder.
            overrides: Values for dotted keys, which replace the file's as `--set` does.

        Raises:
            InputError: If the file cannot be read, or the study is invalid.
        """
        return load_study(Path(path), overrides or {})

    def replace(self, overrides: Mapping[str, Any]) -> "Study":
        """Return a copy with some keys changed. Defaults that depend on those keys change too.

        Args:
            overrides: The new values, by dotted key.

        Raises:
            InputError: If the changed study is invalid.

        Examples:
            >>> data = {"kind": "tensors", "shape": [4], "classes": ["no", "yes"]}
            >>> study = Study({"data": data, "sites": {name: {"rows": 100} for name in "abc"}})
            >>> private = study.replace({"privacy.epsilon": 3.0})
            >>> study["training.batch_size"], private["training.batch_size"]
            (32, 64)
        """
        return Study(_overridden(self._document, overrides))

    @property
    def digest(self) -> str:
        """The plan's SHA-256 in hex, which covers the settings, steps and wire version.

        Local paths, hardware and keys that the method never reads are no part of it.
        """
        return self._resolved.plan.digest.hex()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the keys for a sweep's workers, with any method that was registered here."""
        method = self._resolved.method
        is_known = method.name in (*registry.BUILT_IN, *registry.installed())
        return _restored, (self._document, None if is_known else method)

    def __getitem__(self, key: str) -> Any:
        return reduce(getitem, _split(key), self._resolved.settings.model_dump())

    def __repr__(self) -> str:
        settings = self._resolved.settings
        return f"<Study: {settings.method}, {len(settings.sites)} sites>"


def _restored(document: Document, method: Declaration | None) -> Study:
    if method and method.name not in (known.name for known in registry.at_hand()):
        registry.register_method(method)
    return Study(document)


def load_study(
    path: Path,
    overrides: Mapping[str, Any],
    *,
    with_data: bool = False,
    admit_method: Callable[[str], None] = lambda name: None,
) -> Study:
    """Read a study file. With `with_data`, missing data files are reported as problems too.

    `admit_method` is asked before an entry point's method is loaded, and raises to refuse it.
    """
    document = read_toml(path, "study")
    rename_study_keys(document)
    _anchor_paths(document, path.absolute().parent)
    document = _overridden(document, overrides)
    if registry.needs_loading(document.get("method")):
        admit_method(document["method"])
    problems = Problems()
    with problems.gather(f"{path}: "):
        study = Study(document)
    for key, section, last in _paths(document):
        if with_data and last != "start_from" and not Path(section[last]).exists():
            problems.add(f"{path}: {key} is {section[last]}, which does not exist; fix it")
    problems.raise_any()
    return study


def at_epsilon(study: Study, epsilon: float, more: Mapping[str, Any] | None = None) -> Study:
    """Return a study at another ε. A site keeps its own only if that is stricter, and finite."""
    sites = {name: dict(site) for name, site in study.as_written["sites"].items()}
    for site in sites.values():
        if epsilon == math.inf or site.get("epsilon", 0) > epsilon:
            site.pop("epsilon", None)
    return study.replace({**(more or {}), "privacy.epsilon": epsilon, "sites": sites})


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse each `KEY=VALUE` of `--set`. A value that is not TOML is taken as text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value; write --set KEY=VALUE")
        try:
            name = "path" if key.strip().endswith((".path", ".weights", ".start_from")) else "value"
            overrides[key.strip()] = parse_toml(f"{name} = {text}")[name]
        except ValueError:
            overrides[key.strip()] = text.strip()
    return overrides


def _split(key: str) -> list[str]:
    try:
        nested: Any = parse_toml(f"{key} = 0")
    except ValueError:
        raise InputError(
            f"{key!r:.99} is not a key; write it like training.epochs, and quote a part with spaces"
        ) from None
    parts = []
    while isinstance(nested, dict) and nested:
        part, nested = next(iter(nested.items()))
        parts.append(part)
    return parts


def _overridden(document: Document, overrides: Mapping[str, Any]) -> Document:
    changed = copy.deepcopy(document)
    for key, given in overrides.items():
        keys = tuple(_split(key) or [key])
        if is_party(keys) and is_source(given):  # the party keeps its other keys
            keys = (*keys, "path")
        *parents, last = keys
        value = with_names({last: with_copies(given, keys)})[last]
        section = changed
        for parent in parents:
            section = _within(section, parent, key)
        if is_party(keys[:-1]) and last in ("path", "dataset"):  # the new data replaces either
            section.pop("path", None)
            section.pop("dataset", None)
        section[last] = copy.deepcopy(value)
    return changed


def _within(section: Any, name: str, key: str) -> Any:
    """Return a section's own section, or the one of `[[analyses]]` that has this name."""
    if isinstance(section, list):
        if not (named := [each for each in section if lookup(each, "name") == name]):
            raise InputError(f"{key} cannot be set, since no analysis is called {name}; fix it")
        return named[0]
    found = section.setdefault(name, {})
    is_an_analysis = name == COMPOSITE and isinstance(found, list) and len(_split(key)) > 2
    if not (isinstance(found, dict) or is_an_analysis):
        raise InputError(f"{key} cannot be set, since {name} is not a section; fix it")
    return found


def _paths(document: Document) -> Iterator[tuple[str, Document, str]]:
    """Yield, for each path in a study, its dotted key, its section and its key in that."""
    sites = document.get("sites")
    names: list[tuple[str, ...]]
    names = [("sites", name, "path") for name in sites] if isinstance(sites, dict) else []
    names += [("target", "path"), ("evaluation", "path")]
    for keys in (*names, ("model", "weights"), ("model", "start_from")):
        value = lookup(document, *keys)
        if isinstance(value, str | os.PathLike) and not isinstance(value, MemoryFile):
            yield ".".join(keys), lookup(document, *keys[:-1]), keys[-1]


def _anchor_paths(document: Document, folder: Path) -> None:
    for _, section, last in _paths(document):
        section[last] = os.path.normpath(folder / Path(section[last]).expanduser())
