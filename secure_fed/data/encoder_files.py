"""Find a text encoder's files, in a folder, on the hub or in a model, and check their pins."""

import hashlib
from pathlib import Path

from secure_fed.data.hub import from_hub
from secure_fed.errors import InputError
from secure_fed.study.keys.encoders import (
    CONFIG,
    MOST_FILE_BYTES,
    TOKENIZER,
    WEIGHTS,
    EncoderSource,
)

_FILES = f"{CONFIG}, {TOKENIZER} and {WEIGHTS}"


def path_of(name: str, repository: str | None, local: Path | None) -> Path:
    """Return the path of one of the encoder's three files. `local` comes before the hub."""
    if local is None and repository is None:
        raise InputError(
            "model.encoder names no repository on the Hugging Face hub; set model.weights to the "
            f"folder that has its {_FILES}"
        )
    if local is None:
        advice = f"check the name, or put its {_FILES} in a folder and set model.weights to that"
        return from_hub(str(repository), name, advice)
    if not local.exists():
        raise InputError(f"{local} does not exist; give the folder that has the encoder's {_FILES}")
    if name == WEIGHTS and local.is_file():
        return local
    if not (path := (local if local.is_dir() else local.parent) / name).is_file():
        raise InputError(
            f"{path} does not exist; write the encoder and its tokenizer into that folder, with "
            "their save_pretrained"
        )
    return path


def small_file(path: Path) -> bytes:
    """Return the content of a configuration or a tokenizer."""
    if path.stat().st_size > (most := MOST_FILE_BYTES // 32 * (1 if path.name == CONFIG else 31)):
        raise InputError(f"{path} has over {most:,} bytes; use an encoder with a smaller one")
    return path.read_bytes()


def pinned_file(source: EncoderSource, name: str) -> bytes:
    """Return the configuration or the tokenizer. Raise `InputError` unless it is the pinned one."""
    key = "config_sha256" if name == CONFIG else "tokenizer_sha256"
    if source.stored is not None:
        where, content = f"the {name} within the model's file", source.stored[name]
    else:
        path = path_of(name, source.keys.repository, source.local)
        where, content = str(path), small_file(path)
    if (found := hashlib.sha256(content).hexdigest()) != (pin := getattr(source.keys, key)):
        raise InputError(
            f"{where} has the SHA-256 {found}, but the study pins {pin}; get the pinned file or, "
            f"if all parties agree on this one, set model.encoder.{key} to its hash"
        )
    return content
