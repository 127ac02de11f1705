"""Defaults that depend on other keys. They are filled in after any `--set`."""

import math
from typing import Any

from protocols.backend import default_threshold

Document = dict[str, Any]


def lookup(document: Document, *keys: str) -> Any:
    """The value under `keys`, or None. The document has not been validated yet."""
    value: Any = document
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def defaults_for(document: Document) -> Document:
    table = lookup(document, "data", "kind") == "table"
    method = document.get("method", "copa" if "target" in document else "copa-dg")
    sites = document.get("sites")
    paper_igd = lookup(document, "gala", "igd") == "paper"
    private = lookup(document, "privacy", "epsilon") not in (None, math.inf)
    batch_size, learning_rate = plain_batch, plain_rate = (32 if table else 64), 0.03
    norm = "layer" if table else "batch" if method == "fedavg" else "hbin"
    if private:
        batch_size, learning_rate = (64, 0.1) if table else (128, 0.1)
        norm = {"batch": "layer", "hbin": "group-hbin"}.get(norm, norm)

    # An image model that is trained from scratch under DP is so unsure that IGD collapses it.
    too_weak = private and not table

    def given(key: str, default: float) -> Any:
        value = lookup(document, "training", key)
        return default if value is None else value

    return {
        "method": method,
        "rounds": 20 if table else 12,
        "evaluation": {"holdout": 0.0 if lookup(document, "evaluation", "path") else 0.2},
        "model": {"name": "mlp" if table else "cnn", "norm": norm, "width": 64 if table else 128},
        "training": {
            "epochs": 1,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            # The coordinator trains without noise, so DP's larger steps are not for it.
            "target_batch_size": plain_batch if private else given("batch_size", plain_batch),
            "target_learning_rate": plain_rate if private else given("learning_rate", plain_rate),
            "weight_decay": 5e-4,
            "augment": method != "fedavg",
        },
        "aggregation": {
            "threshold": default_threshold(len(sites) if isinstance(sites, dict) else 0)
        },
        "gala": {
            "igd_weight": 0.0 if too_weak else 0.1 if table or paper_igd else 1.0,
            # The balance term assumes even classes, which a table's outcome seldom has.
            "balance_weight": 0.0 if too_weak or table or paper_igd else 1.0,
        },
    }


def with_defaults(document: Document) -> Document:
    filled = dict(document)
    for key, default in defaults_for(document).items():
        given = filled.setdefault(key, default)
        if isinstance(default, dict) and isinstance(given, dict):
            filled[key] = default | given
    return filled
