"""What a study must know of the pretrained and the fixed networks, without loading torch."""

from secure_fed.study.keys.draft import Draft
from secure_fed.study.keys.encoders import E5, E5_KEYS

STAGES = ("stem", "stage1", "stage2", "stage3", "stage4")

# name -> the SHA-256 of the hub's weights, where one is pinned: timm's own, then torchvision's
RESNETS = {
    "resnet18": "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    "resnet50": "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    "resnet101": None,
}
_TORCHVISION = {
    "resnet18": "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
    "resnet50": "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
}

CNN1D = "cnn1d"
UNET = "unet"

# Networks of which nothing is trained: a model on them is a linear head and no more.
DINOV2, HOG, LINEAR, SPECTRA = FIXED = "dinov2-small", "hog", "linear", "spectra"
# Their numbers of features, and the default text encoder's. `linear` has one for each input.
FIXED_WIDTHS = {DINOV2: 384, HOG: 1536, SPECTRA: 1024, E5: E5_KEYS.width}
FIXED_LENGTH = 4.0  # of frozen features: beside it, a head's bias takes little of DP's clip norm
SMALL_IMAGE = 64  # pixels: the most for which a network that is not pretrained is the default
DINOV2_SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
DINOV2_SIZE = 140  # pixels; the default
PATCH = 14  # the side of DINOv2's patches, in pixels


def fixed_network(draft: Draft) -> str:
    """Return the fixed network that suits the data. Images of no stated size get DINOv2."""
    if draft.is_signals:
        return SPECTRA
    if draft.is_text:
        return E5
    size = draft["data.image_size"]
    is_small = isinstance(size, int) and size <= SMALL_IMAGE
    return LINEAR if draft.is_table else HOG if is_small else DINOV2


def is_frozen(draft: Draft) -> bool:
    """Return whether the network will be wholly frozen, once the defaults are filled in."""
    if draft.is_text:
        return not draft["model.lora_rank"]
    name, freeze = draft["model.name"], draft["model.freeze"]
    by_default = isinstance(name, str) and name in RESNETS and not draft["model.hbin_stages"]
    return name in FIXED or (freeze == "all" if freeze else by_default)


def has_fixed_length(draft: Draft) -> bool:
    """Return whether the network is frozen and gives features of `FIXED_LENGTH`."""
    return is_frozen(draft) and draft["model.name"] != LINEAR


def default_pretraining(pin: object) -> str:
    """Return the default `model.pretraining`, which follows a pinned file of the hub's."""
    named = dict.fromkeys(filter(None, RESNETS.values()), "timm")
    named |= dict.fromkeys(_TORCHVISION.values(), "torchvision")
    return named.get(str(pin).lower(), "auto")


def _is_torchvision(pretraining: object, freeze: object) -> bool:
    return pretraining == "torchvision" or (pretraining == "auto" and freeze != "all")


def resnet_pin(name: str, pretraining: object, freeze: object) -> str | None:
    """Return the default `model.sha256` of a ResNet."""
    return _TORCHVISION.get(name) if _is_torchvision(pretraining, freeze) else RESNETS[name]


def repository(name: str, pretraining: object, freeze: object) -> str:
    """Return the repository of the Hugging Face hub that has the weights."""
    if name == DINOV2:
        return f"facebook/{name}"
    return f"timm/{name}.{'tv' if _is_torchvision(pretraining, freeze) else 'a1'}_in1k"


def trains_slowly(pin: str | None, freeze: object) -> bool:
    """Return whether timm's weights are fine-tuned. They are large, so SGD hardly moves them."""
    return pin is not None and pin in RESNETS.values() and freeze != "all"


def frozen_stages(freeze: object) -> tuple[str, ...]:
    """Return the frozen stages, of which `model.freeze` names the last."""
    if freeze == "all":
        return STAGES
    return STAGES[: STAGES.index(freeze) + 1] if freeze in STAGES else ()
