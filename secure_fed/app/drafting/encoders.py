"""Describe and pin the text encoder that `init --encoder` names."""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from secure_fed.data.encoder_files import path_of, small_file
from secure_fed.errors import InputError
from secure_fed.storage import sha256_of
from secure_fed.study.keys.encoders import (
    ADAPTED,
    CONFIG,
    E5,
    E5_KEYS,
    MOST_VALUES,
    TOKENIZER,
    WEIGHTS,
    EncoderKeys,
    most_tokens,
)


@dataclass(frozen=True)
class DraftedEncoder:
    """The keys that a study needs for an encoder other than the default."""

    keys: EncoderKeys
    sha256: str
    folder: Path | None
    most_tokens: int


def describe_encoder(given: str | None) -> DraftedEncoder | None:
    """Read an encoder from a folder or from the hub. Return None for the default encoder."""
    folder = Path(given) if given and Path(given).is_dir() else None
    if given is None or (folder is None and given in (E5, E5_KEYS.repository)):
        return None
    if folder is None and (given.startswith((".", "/", "~")) or Path(given).exists()):
        raise InputError(f"--encoder {given} is no folder; give one, or a name on the hub")
    repository = None if folder else given
    config, tokenizer = (small_file(path_of(n, repository, folder)) for n in (CONFIG, TOKENIZER))
    try:
        settings = json.loads(config)
        if (kind := settings["model_type"]) not in ADAPTED:
            raise InputError(
                f"--encoder {given} has the architecture {kind!r:.40}; give one of "
                f"{', '.join(ADAPTED)}"
            )
        weights = path_of(WEIGHTS, repository, folder)
        keys = EncoderKeys(
            repository=repository,
            architecture=kind,
            width=settings.get("hidden_size") or settings["dim"],
            layers=settings.get("num_hidden_layers") or settings["n_layers"],
            values=_values_in(weights),
            config_sha256=hashlib.sha256(config).hexdigest(),
            tokenizer_sha256=hashlib.sha256(tokenizer).hexdigest(),
        )
        return DraftedEncoder(keys, sha256_of(weights), folder, most_tokens(settings))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, SafetensorError):
        raise InputError(
            f"--encoder {given} has a damaged {CONFIG} or {WEIGHTS}; write them again with "
            "save_pretrained"
        ) from None


def _values_in(weights: Path) -> int:
    with safe_open(weights, "np") as file:
        values = sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    if values > MOST_VALUES:
        raise InputError(
            f"{weights} has {values:,} values; use an encoder of {MOST_VALUES:,} or fewer"
        )
    return values
