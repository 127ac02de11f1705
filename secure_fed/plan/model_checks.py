"""Check that the keys of `[model]` suit each other, the data and the training."""

from collections.abc import Iterator

from secure_fed.plan.text_network import ENCODER_KEYS, text_conflicts
from secure_fed.plan.unet import mask_conflicts
from secure_fed.study.keys.backbones import (
    CNN1D,
    DINOV2,
    FIXED,
    LINEAR,
    PATCH,
    RESNETS,
    SPECTRA,
    frozen_stages,
    repository,
)
from secure_fed.study.keys.encoders import ENCODERS
from secure_fed.study.keys.settings import Settings

_OF_ANY = {"name", "start_from", "start", "pretraining", "colour"}
_RESNET = {"norm", "freeze", "hbin_stages", "statistics", "weights", "sha256"}
_KEYS = dict.fromkeys(RESNETS, _RESNET) | {"custom": {"extractor", "freeze"}, "conv4": {"norm"}}
_KEYS["mlp"] = {"norm", "width", "initial_scale"}
_KEYS |= {name: {"freeze"} for name in FIXED} | {DINOV2: {"freeze", "weights", "sha256"}}
_KEYS |= dict.fromkeys(ENCODERS, ENCODER_KEYS)


def model_conflicts(settings: Settings) -> Iterator[str]:
    model, kind, training = settings.model, settings.data.kind, settings.training
    yield from mask_conflicts(settings)
    used = _KEYS.get(model.name, {"norm", "width"})
    for key in sorted(model.model_dump(exclude_none=True).keys() - _OF_ANY - used):
        yield f"model.{key} does not apply to {model.name}; remove it"
    if (start := model.start) and start.privacy == "dp":
        for key in ("epsilon", "delta", "unit"):
            if getattr(start, key) is None:
                yield f"model.start.{key} is missing; pin the model with `secure-fed enroll`"
    if kind == "text" or model.name in ENCODERS:
        yield from text_conflicts(settings)
    elif model.name == "custom":
        if model.extractor is None:
            yield "model.name is custom; set model.extractor to your module, or its entry point"
        if model.freeze not in (None, "none", "all"):
            yield f"model.freeze is {model.freeze}, but a custom model has no stages; use all"
    elif (kind == "signals") != (model.name in (CNN1D, SPECTRA)) or (
        kind != "signals" and (kind == "images") == (model.name in ("mlp", LINEAR))
    ):
        yield f"model.name {model.name} does not fit {kind}; remove it"
    elif model.name in FIXED:
        yield from _fixed_conflicts(settings)
    elif model.name == "mlp" and model.norm != "layer":
        yield f"model.norm {model.norm} is for images; use layer"
    elif model.name in RESNETS:
        yield from _resnet_conflicts(settings)
    elif model.norm == "fixed":
        yield "model.norm fixed keeps a ResNet's pretrained statistics; remove it"
    if settings.private and model.norm in ("batch", "hbin"):
        instead = "fixed" if model.name in RESNETS else "group-hbin"
        yield f"model.norm {model.norm} has batch statistics, which DP cannot cover; use {instead}"
    if settings.private and training.balance_classes:
        yield "training.balance_classes counts a site's classes, which DP does not cover; remove it"
    if training.cutout and (kind != "images" or training.strong_view):
        yield "training.cutout is part of the built-in strong view of images; remove it"
    if model.freeze == "all" and (training.cutout or training.strong_view):
        yield (
            "model.freeze is all, so features are computed once, from plain rows; freeze less, or "
            f"remove training.{'cutout' if training.cutout else 'strong_view'}"
        )


def _fixed_conflicts(settings: Settings) -> Iterator[str]:
    model, size = settings.model, settings.data.image_size
    if model.freeze != "all":
        yield f"model.freeze is {model.freeze}, but nothing of {model.name} is trained; remove it"
    if model.name == DINOV2 and size % PATCH:
        yield (
            f"data.image_size is {size}, but {DINOV2} cuts images into patches of {PATCH} pixels; "
            f"give a multiple of {PATCH}, such as 140 or 224, or remove it"
        )


def _resnet_conflicts(settings: Settings) -> Iterator[str]:
    model = settings.model
    if model.norm not in ("hbin", "batch", "fixed"):
        yield f"model.norm {model.norm} would undo the pretraining; use hbin, batch or fixed"
    if model.hbin_stages and model.norm != "hbin":
        yield f"model.hbin_stages names stages, but model.norm is {model.norm}; remove the stages"
    if model.statistics == "batch" and model.norm == "fixed":
        yield "model.statistics is batch, but model.norm fixed keeps the pretrained ones; remove it"
    if both := sorted(set(model.hbin_stages or ()) & set(frozen_stages(model.freeze))):
        yield f"model.hbin_stages names {', '.join(both)}, which model.freeze freezes; choose one"
    if model.sha256 is None:
        yield (
            f"model.sha256 is missing, and {model.name} has no default; give the SHA-256 of "
            f"model.weights, or of model.safetensors in the hub's "
            + repository(model.name, model.pretraining, model.freeze)
        )
    if settings.data.image_size < 32:
        yield f"data.image_size is {settings.data.image_size}; give a ResNet 32 or, better, 224"
