"""The optional dependencies. Code calls `require` before it imports the libraries of an extra."""

import shlex
import sys
from importlib.util import find_spec

from secure_fed.errors import InputError

# Each extra of pyproject.toml that secure-fed itself imports: its modules, and their requirements.
EXTRAS = {
    "networks": {
        "torch": "torch>=2.6",
        "torchvision": "torchvision>=0.21",
        "opacus": "opacus>=1.6",
        "timm": "timm>=1.0.15",
    },
    "onnx": {
        "onnx": "onnx>=1.18",
        "onnxruntime": "onnxruntime>=1.22",
        "onnxscript": "onnxscript>=0.5",
    },
    "text": {
        "peft": "peft>=0.17",
        "tokenizers": "tokenizers>=0.21",
        "transformers": "transformers>=5.0",
    },
}


def is_installed(extra: str) -> bool:
    """Return whether all the libraries of an extra are there, without importing any."""
    return all(map(find_spec, EXTRAS[extra]))


def require(extra: str, purpose: str) -> None:
    """Raise `InputError`, with the command that installs it, unless an extra is installed.

    The command names the libraries and not `secure-fed[extra]`, so it works however secure-fed was
    installed, and never asks a package index for a project of that name.

    Args:
        extra: A key of `EXTRAS`.
        purpose: What needs the extra, as the subject of a sentence, such as "Writing ONNX".
    """
    if missing := [module for module in EXTRAS[extra] if find_spec(module) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra].values()])
        raise InputError(
            f"{purpose} needs the extra secure-fed[{extra}], and this Python lacks "
            f"{', '.join(missing)}; install it with: {command}"
        )
