"""A log's study may name a network of the user's own. Its plan is derived without that code."""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from secure_fed import plugins
from secure_fed.learning.extractor import PREFIX
from secure_fed.protocols.chain import Entry
from secure_fed.schema.settings import Model, Settings

Field = dict[str, Any]  # a tensor's name and shape, as a log records them


def without_foreign_code(
    study: Settings, entries: Iterable[Entry], allowed: Collection[str], source: str
) -> Settings:
    """The study with its network loaded if that is allowed, or else with one of the same width."""
    name, key = study.model.extractor, "model.extractor"
    if name is None:
        return study
    if plugins.is_allowed(name, key, allowed):
        model = study.model.model_copy(
            update={"extractor": plugins.admit(name, key, allowed, source)}
        )
    else:
        model = Model(name="mlp", norm="layer").model_copy(update={"width": _width(entries)})
    return study.model_copy(update={"model": model})


def with_logged_network(planned: list[Field], entries: Iterable[Entry]) -> list[Field]:
    """A stand-in's fields, with the network's tensors as the log first gives them."""
    others = [field for field in planned if not field["name"].startswith(PREFIX)]
    if others == planned:
        return planned
    networks = ([f for f in fields if f["name"].startswith(PREFIX)] for fields in _tensors(entries))
    return [*next(filter(None, networks), []), *others]


def _width(entries: Iterable[Entry]) -> int:
    for fields in _tensors(entries):
        for field in fields:
            name = field["name"]
            if name.endswith(("head", "centroids")) and not name.startswith(PREFIX):
                has_bias = name.endswith("head")
                return max(1, min(int(field["shape"][-1]) - has_bias, 2**24))
    return 1


def _tensors(entries: Iterable[Entry]) -> Iterator[list[Field]]:
    return (json.loads(entry.fields) for entry in entries if entry.kind in ("Start", "Receipt"))
