"""Defaults that depend on other keys. They are filled in after any `--set`."""

import math
from typing import Any

from secure_fed.protocols.backend import default_threshold
from secure_fed.schema.backbones import RESNETS, STAGES, frozen_stages

Document = dict[str, Any]


def lookup(document: Document, *keys: str) -> Any:
    """The value under `keys`, or None. The document has not been validated yet."""
    value: Any = document
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def defaults_for(document: Document) -> Document:
    table = lookup(document, "data", "kind") in ("table", "tensors")
    method = document.get("method", "copa" if "target" in document else "copa-dg")
    sites = document.get("sites")
    paper_igd = lookup(document, "gala", "igd") == "paper"
    private = lookup(document, "privacy", "epsilon") not in (None, math.inf)
    batch_size, learning_rate = plain_batch, plain_rate = (32 if table else 64), 0.03
    model = _model_defaults(document, method, table=table, private=private)
    pretrained = model["name"] in RESNETS
    if pretrained and model["freeze"] != "all":
        batch_size, learning_rate = plain_batch, plain_rate = 32, 0.002
    if private:
        batch_size, learning_rate = (64, 0.1) if table else (128, 0.1)
    scored = lookup(document, "evaluation", "path") or lookup(document, "evaluation", "dataset")

    # An image model that is trained from scratch under DP is so unsure that IGD collapses it.
    too_weak = private and not table

    def given(key: str, default: float) -> Any:
        value = lookup(document, "training", key)
        return default if value is None else value

    return {
        "method": method,
        "rounds": 20 if table else 12,
        "data": {"image_size": 224} if pretrained else {},
        "evaluation": {"holdout": 0.0 if scored else 0.2},
        "model": model,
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
            "centroids": "predicted" if table or private else "labelled",
            "igd_weight": 0.0 if too_weak else 0.1 if table or paper_igd else 1.0,
            "sharpen": 1.0 if table or paper_igd else 2.0,
            "balance": "kept" if table else "auto",
            "balance_weight": 0.0 if too_weak or table or paper_igd else 1.0,
        },
    }


def _model_defaults(document: Document, method: object, *, table: bool, private: bool) -> Document:
    def given(key: str) -> Any:
        return lookup(document, "model", key)

    name = str(given("name") or ("custom" if given("extractor") else "mlp" if table else "cnn"))
    norm = "layer" if table else "batch" if method == "fedavg" else "hbin"
    if name == "custom":
        return {"name": name}
    if name in RESNETS:
        freeze = given("freeze") or ("none" if given("hbin_stages") else "all")
        norm = given("norm") or ("fixed" if private or freeze == "all" else norm)
        early = [stage for stage in STAGES[:2] if stage not in frozen_stages(freeze)]
        hybrid = early if norm == "hbin" else []
        pin = RESNETS[name]
        return {"name": name, "norm": norm, "freeze": freeze, "hbin_stages": hybrid, "sha256": pin}
    if private:
        norm = {"batch": "layer", "hbin": "group-hbin"}.get(norm, norm)
    width = {"mlp": 64, "digit5": 2048, "conv4": None}.get(name, 128)
    return {"name": name, "norm": norm, "width": width}


def with_defaults(document: Document) -> Document:
    filled = dict(document)
    for key, default in defaults_for(document).items():
        if key == "data" and key not in filled:
            continue  # it is reported as missing
        given = filled.setdefault(key, default)
        if isinstance(default, dict) and isinstance(given, dict):
            filled[key] = default | given
    return filled
