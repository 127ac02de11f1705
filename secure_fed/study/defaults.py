"""Defaults that depend on other keys. They are filled in after any `--set`."""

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
    return {
        "method": method,
        "rounds": 20 if table else 12,
        "evaluation": {"holdout": 0.0 if lookup(document, "evaluation", "path") else 0.2},
        "model": {
            "name": "mlp" if table else "cnn",
            "norm": "layer" if table else "batch" if method == "fedavg" else "hbin",
            "width": 64 if table else 128,
        },
        "training": {
            "epochs": 1,
            "batch_size": 32 if table else 64,
            "learning_rate": 0.03,
            "weight_decay": 5e-4,
            "augment": method != "fedavg",
        },
        "aggregation": {
            "threshold": default_threshold(len(sites) if isinstance(sites, dict) else 0)
        },
        "gala": {
            "igd_weight": 0.1 if table or paper_igd else 1.0,
            # The balance term assumes even classes, which a table's outcome seldom has.
            "balance_weight": 0.0 if table or paper_igd else 1.0,
        },
    }


def with_defaults(document: Document) -> Document:
    filled = dict(document)
    for key, default in defaults_for(document).items():
        given = filled.setdefault(key, default)
        if isinstance(default, dict) and isinstance(given, dict):
            filled[key] = default | given
    return filled
