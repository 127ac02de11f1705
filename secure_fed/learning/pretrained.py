"""A backbone's weights, from a local file or the Hugging Face hub, checked against their pin."""

import hashlib
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from secure_fed.data.hub import from_hub
from secure_fed.errors import InputError
from secure_fed.study.keys.backbones import repository
from secure_fed.study.keys.settings import ModelKeys

MAX_WEIGHTS_BYTES = 2**30
_FILE = "model.safetensors"


def pretrained_weights(model: ModelKeys) -> dict[str, Tensor]:
    """Return a backbone's checked weights. They are cached, so copy them before any change."""
    assert model.sha256 is not None
    home = repository(model.name, model.pretraining, model.freeze)
    advice = "fetch it elsewhere, and set model.weights to it"
    return pinned_weights(model.weights or from_hub(home, _FILE, advice), model.sha256)


@lru_cache(maxsize=1)
def pinned_weights(path: Path, pin: str) -> dict[str, Tensor]:
    """Return the tensors in this file. Raise `InputError` unless `pin` is its SHA-256."""
    if not path.is_file() or path.stat().st_size > MAX_WEIGHTS_BYTES:
        raise InputError(f"model.weights is {path}; give a safetensors file of at most 1 GiB")
    content = path.read_bytes()
    if (found := hashlib.sha256(content).hexdigest()) != pin:
        raise InputError(
            f"{path} has the SHA-256 {found}, but the study pins {pin}; get the pinned file or, if "
            "all parties agree on this one, set model.sha256 to its hash"
        )
    try:
        return load(content)
    except SafetensorError as error:
        raise InputError(
            f"{path} is not safetensors ({error}); convert it to that format"
        ) from None
