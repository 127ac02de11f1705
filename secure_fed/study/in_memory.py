"""Let a study hold DataFrames and arrays in place of paths, and count their rows."""

import copy
import math
import os
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from secure_fed import plugins
from secure_fed.data import cells
from secure_fed.data.memory_file import MemoryFile
from secure_fed.data.python_objects import is_in_memory, is_instance
from secure_fed.errors import InputError, Problems
from secure_fed.study.checks import validate
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.draft import Document, lookup
from secure_fed.study.keys.spelling import normalise

_SOURCES = ("path", "dataset")


def rounded_up(rows: int) -> int:
    """Round a public count up to two significant figures, and at least to a multiple of ten."""
    unit: int = 10 ** max(1, len(str(rows)) - 2)
    return math.ceil(rows / unit) * unit


def is_party(keys: tuple[str, ...]) -> bool:
    """Return whether these nested keys name the section of a site, the target or the test rows."""
    return keys in (("target",), ("evaluation",)) or (len(keys) == 2 and keys[0] == "sites")


def with_copies(value: Any, keys: tuple[str, ...] = ()) -> Any:
    """Return the value of a study's nested `keys`, with a copy in place of any data in memory.

    Data that stands for a party's whole section becomes its `path`.
    """
    is_data = bool(keys) and keys[-1] in _SOURCES and is_party(keys[:-1])
    if isinstance(value, Mapping) and not is_data:
        return {key: with_copies(own, (*keys, str(key))) for key, own in value.items()}
    if is_party(keys) and is_source(value) and not isinstance(value, str):
        return {"path": with_copies(value, (*keys, "path"))}
    if is_data and (is_in_memory(value) or _is_texts(value)):
        from secure_fed.data.data_copy import DataCopy

        return DataCopy.of(value, keys[-2])
    if is_data and keys[-1] == "dataset":
        return value
    key, is_list = ".".join(keys) or "the study", isinstance(value, list | tuple)
    if is_in_memory(value) or (is_list and any(map(is_in_memory, value))):
        raise InputError(
            f"{key} is given an array or a DataFrame; give those only as sites.NAME, target or "
            "evaluation, and give any other key a plain value or a list"
        )
    if (is_party(keys) or is_data) and isinstance(value, Sized) and not is_source(value):
        raise InputError(
            f"{key} is a {type(value).__name__}; give a path, a DataFrame or (X, y), or give a "
            'Dataset as {"dataset": ...}'
        )
    return value


def with_files(document: Document) -> Document:
    """Return a study whose copies of data are files in memory, and whose sites all have `rows`.

    A site that does not state its rows gets the count that `init` would write. A path has none,
    since each party reads the study, and only one has the file.
    """
    document, copies = copy.deepcopy(document), {}
    for keys, section in _parties(document):
        is_counted = "rows" not in section and (keys[0] == "sites" or section.get("share") is True)
        rows: Any = section.get("dataset")
        for key in [key for key in _SOURCES if _is_copy(section.get(key))]:
            copies[keys] = section[key], is_counted
            rows = section.pop(key).x
            section.pop("dataset", None)
            section["path"] = Path()
        if keys not in copies:
            by_row = lookup(document, "data", "patient") is None
            rows = plugins.given(rows) if by_row else None
        if is_counted and isinstance(rows, Sized):
            section["rows"] = rounded_up(max(1, len(rows)))
    if not copies:
        return document
    data, problems = validate(document).settings.data, Problems()
    for keys, (held, is_counted) in copies.items():
        with problems.gather():
            section = lookup(document, *keys)
            section["path"] = file = held.file_for(data)
            if is_counted and keys[0] == "sites":
                section["rows"] = rounded_up(max(1, _units_in(file, data)))
    problems.raise_any()
    return document


def is_source(value: object) -> bool:
    """Return whether this can be a party's data: a path, or data in memory."""
    is_held = _is_copy(value) or is_in_memory(value) or _is_texts(value)
    return is_held or isinstance(value, str | os.PathLike)


def _is_texts(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], str)


def _is_copy(value: object) -> bool:
    return is_instance(value, "secure_fed.data.data_copy", "DataCopy")


def _parties(document: Document) -> Iterator[tuple[tuple[str, ...], Document]]:
    sites = document.get("sites")
    names = [("sites", name) for name in sites] if isinstance(sites, dict) else []
    for keys in (*names, ("target",), ("evaluation",)):
        if isinstance(section := lookup(document, *keys), dict):
            yield keys, section


def _units_in(file: MemoryFile, data: Data) -> int:
    """Return the number of a file's patients or, if it has none, of its rows with a label."""
    from secure_fed.data.table_file import TableFile

    if file.table is None:
        ids = file.arrays.get(data.patient or "")
        return len(file.arrays["x"] if ids is None else {*map(normalise, set(ids.tolist()))})
    names = [data.patient] if data.patient else data.label_columns
    gaps = {name: cells.MISSING | {*map(normalise, data.missing_in_label(name))} for name in names}
    has_label, patients, rows = any if data.labels else all, set[str](), 0
    for chunk in TableFile.of(file, data).chunks(names):
        known = {
            name: {t for t in set(chunk[name]) if normalise(t) not in gaps[name]} for name in names
        }
        patients.update(map(normalise, known.get(data.patient or "", ())))
        flags = (map(known[name].__contains__, chunk[name]) for name in names)
        rows += sum(map(has_label, zip(*flags, strict=True))) if names else len(chunk.lines)
    return len(patients) if data.patient else rows
