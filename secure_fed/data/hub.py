"""Fetch one file of a pretrained model from the Hugging Face hub. The caller checks its pin."""

import os
from pathlib import Path

from secure_fed.errors import InputError


def from_hub(repository: str, name: str, advice: str) -> Path:
    """Return the file's path in the hub's cache. If it cannot be had, the error gives `advice`."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        if isinstance(cached := try_to_load_from_cache(repository, name), str):
            return Path(cached)  # the pin vouches for it, so the hub need not be asked
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the client's errors have no common base
        raise InputError(
            f"the {name} of {repository} cannot be fetched from the Hugging Face hub "
            f"({type(error).__name__}); {advice}"
        ) from None
