"""Defaults that depend on other keys. They are filled in after any `--set`."""

import math
from collections.abc import Iterable
from typing import Any

from secure_fed.plan import registry
from secure_fed.plan.declaration import Declaration
from secure_fed.study.keys.backbones import (
    CNN1D,
    DINOV2,
    DINOV2_SHA256,
    DINOV2_SIZE,
    FIXED,
    LINEAR,
    RESNETS,
    STAGES,
    UNET,
    default_pretraining,
    frozen_stages,
    has_fixed_length,
    resnet_pin,
)
from secure_fed.study.keys.draft import Document, Draft, lookup
from secure_fed.study.keys.encoders import E5, ENCODERS, encoder_defaults
from secure_fed.study.keys.settings import NETWORK_SECTIONS
from secure_fed.study.mask_defaults import mask_defaults
from secure_fed.study.text_defaults import text_defaults
from secure_fed.tasks import task_named

_ROWS_A_ROUND, _MOST_EPOCHS = 1000, 20  # enough steps for a small site's head to converge
_WINDOWS_A_ROUND = 500  # likewise, for a network on signals
_ADAM_RATE = 0.001


def method_name(document: Document) -> Any:
    """Return the study's `method`, or else the default for its task and its target."""
    is_usable = "target" in document and not Draft(document)["target.private"]
    default = registry.WITH_TARGET if is_usable else registry.WITHOUT_TARGET
    task = task_named(Draft(document)["data.task"])
    if not (task.has_classes or task.has_masks):
        default = registry.BASELINE
    return document.get("method", default)


def defaults_for(
    document: Document, method: Declaration | None = None, others: Iterable[Declaration] = ()
) -> Document:
    """Return the defaults under `method` (the study's, if None) and for the `others`' sections."""
    method, draft = method or registry.find_method(method_name(document)), Draft(document)
    own = dict(method.defaults(draft))
    for other in others:
        section = f"{other.options_key}."
        own = {k: v for k, v in other.defaults(draft).items() if k.startswith(section)} | own
    if not method.scales_values:
        own = {"data.scaled": False} | own
    suggested: Document = {}
    for key, value in own.items():
        *sections, last = key.split(".")
        (suggested.setdefault(sections[0], {}) if sections else suggested)[last] = value
    draft = Draft(_beneath(document, suggested))
    return _beneath(suggested, _beneath(text_defaults(draft), _general(draft, method)))


def with_defaults(
    document: Document, method: Declaration, others: Iterable[Declaration] = ()
) -> Document:
    """Return the document with a default for each key that it leaves out."""
    # A study may keep the sections that this kind never reads, so that `--set method=` is enough.
    unread = set(NETWORK_SECTIONS) - set(method.sections)
    document = {key: value for key, value in document.items() if key not in unread}
    defaults = defaults_for(document, method, others)
    if "data" not in document:
        del defaults["data"]  # it is reported as missing
    return _beneath(document, defaults)


def _beneath(given: Document, defaults: Document) -> Document:
    filled = dict(given)
    for key, default in defaults.items():
        own = filled.setdefault(key, default)
        if isinstance(default, dict) and isinstance(own, dict):
            filled[key] = default | _beneath(own, default)
    return filled


def _general(draft: Draft, method: Declaration) -> Document:
    table, private = draft.is_table, draft.private
    sites = draft["sites"] if isinstance(draft["sites"], dict) else {}
    declared = (lookup(sites, name, "rows") for name in sites)
    rows = max(1, sum(count for count in declared if isinstance(count, int)))
    is_small = table or draft.is_signals
    batch_size, learning_rate = plain_batch, plain_rate = (32 if is_small else 64), 0.03
    model = _model_defaults(draft, "layer" if table else method.image_norm)
    pretrained = model["name"] in RESNETS
    if pretrained and model["freeze"] != "all":
        batch_size, learning_rate = plain_batch, plain_rate = 32, 0.002
    epochs, task = 1, task_named(draft["data.task"])
    if has_fixed_length(draft) and not private:
        learning_rate = task.head_rate
        mean_rows = rows / max(1, len(sites))
        epochs = min(_MOST_EPOCHS, math.ceil(_ROWS_A_ROUND / mean_rows))
    elif draft.is_signals and not private and not draft["data.patient"]:
        epochs = epochs_on_signals(rows / max(1, len(sites)))
    if private:
        batch_size, learning_rate = (64, 0.1) if table else (128, 0.1)
    if draft["training.optimizer"] == "adam":  # its steps do not depend on the gradients' scale
        learning_rate = plain_rate = _ADAM_RATE
    size = 224 if pretrained else DINOV2_SIZE if model["name"] == DINOV2 else None
    scored = draft["evaluation.path"] or draft["evaluation.dataset"]

    def given(key: str, default: float) -> Any:
        value = draft[f"training.{key}"]
        return default if value is None else value

    target_rate, decay = plain_rate if private else given("learning_rate", plain_rate), 5e-4
    if _has_scales(draft):  # a faint signal: `docs/guides/tasks.md` gives the reasons
        target_rate = 0.001
        if model["name"] in ("mlp", LINEAR) and not private and task.predicts_probabilities:
            decay = min(0.01, max(decay, round(50 / rows, 4)))
            if model["name"] == LINEAR:
                learning_rate = _ADAM_RATE if draft["training.optimizer"] == "adam" else 0.2
            else:
                model["initial_scale"] = 0.2

    general = {
        "method": method.name,
        "rounds": 20 if table else 8 if draft.is_signals and not private else 12,
        "data": {"image_size": size} if size else {},
        "evaluation": {"holdout": 0.0 if scored else 0.2},
        "model": model,
        "training": {
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "head_rate_factor": 5.0 if model.get("statistics") == "pretrained" else 1.0,
            # The coordinator trains without noise, so DP's larger steps are not for it.
            "target_batch_size": plain_batch if private else given("batch_size", plain_batch),
            "target_learning_rate": target_rate,
            "weight_decay": decay,
            "augment": False,
            "balance_classes": task.has_classes and not private and not _predicts_a_risk(draft),
        },
        "aggregation": {"threshold": len(sites)},
    }
    return _beneath(mask_defaults(draft, rows / max(1, len(sites))), general)


def epochs_on_signals(windows: float) -> int:
    """Return the epochs of a round for a network on signals, given a site's mean windows."""
    return min(_MOST_EPOCHS, math.ceil(_WINDOWS_A_ROUND / windows))


def _predicts_a_risk(draft: Draft) -> bool:
    """Return whether the second of two classes is an outcome whose risk must be calibrated."""
    classes = draft["data.classes"]
    is_pair = isinstance(classes, list | tuple) and len(classes) == 2
    return is_pair and (draft.is_table or draft["data.prevalence"] is not None)


def _has_scales(draft: Draft) -> bool:
    columns = draft["data.columns"]
    return isinstance(columns, dict) and any(lookup(columns, name, "scale") for name in columns)


def _model_defaults(draft: Draft, norm: str) -> Document:
    def given(key: str) -> Any:
        return draft[f"model.{key}"]

    built_in = "mlp" if draft.is_table else CNN1D if draft.is_signals else "cnn"
    built_in = E5 if draft.is_text else built_in
    built_in = UNET if draft.has_masks else built_in
    name = str(given("name") or ("custom" if given("extractor") else built_in))
    if name == "custom":
        return {"name": name}
    if name in ENCODERS:
        return encoder_defaults(name, draft)
    if name in FIXED:
        return {"name": name, "freeze": "all", "sha256": DINOV2_SHA256 if name == DINOV2 else None}
    if name in RESNETS:
        freeze = given("freeze") or ("none" if given("hbin_stages") else "all")
        norm = given("norm") or ("fixed" if draft.private or freeze == "all" else norm)
        pretraining = given("pretraining") or default_pretraining(given("sha256"))
        statistics = given("statistics") or (None if norm == "fixed" else "pretrained")
        early = STAGES[: 3 if statistics == "pretrained" else 2] if norm == "hbin" else ()
        return {
            "name": name,
            "norm": norm,
            "freeze": freeze,
            "hbin_stages": [stage for stage in early if stage not in frozen_stages(freeze)],
            "statistics": statistics,
            "pretraining": pretraining,
            "sha256": resnet_pin(name, pretraining, freeze),
        }
    if draft.private:
        norm = {"batch": "layer", "hbin": "group-hbin"}.get(norm, norm)
    width = {"mlp": 64, "digit5": 2048, "conv4": None, UNET: 8 if draft.private else 16}.get(
        name, 128
    )
    return {"name": name, "norm": norm, "width": width}
