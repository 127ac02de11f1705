"""The optional dependencies, and the one line that says how to install one that is missing.

The full distribution lacks only `onnx` and `text`. The light one may lack any of them.
"""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from secure_fed.errors import InputError

FULL, LIGHT = "secure-fed", "secure-fed-light"

# Each extra of light/pyproject.toml that secure-fed itself imports: its modules and requirements.
EXTRAS = {
    "networks": {
        "torch": "torch>=2.6",
        "torchvision": "torchvision>=0.21",
        "opacus": "opacus>=1.6",
        "timm": "timm>=1.0.15",
        "sklearn": "scikit-learn>=1.5",
        "mlxtend": "mlxtend>=0.23",
        "huggingface_hub": "huggingface-hub>=0.30",
        "pydicom": "pydicom>=3.0.1",
    },
    "arrow": {"pyarrow": "pyarrow>=17"},
    "tenseal": {"tenseal": "tenseal>=0.3.16", "zstandard": "zstandard>=0.23"},
    "cluster": {"distributed": "dask[distributed]>=2025.1"},
    "formats": {
        "python_calamine": "python-calamine>=0.11",
        "xlrd": "xlrd>=2.0.1",
        "pyreadstat": "pyreadstat>=1.3.6",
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


def distribution() -> str:
    """Return the name under which this code was installed. If both are, the full one's runs."""
    with suppress(PackageNotFoundError):
        version(FULL)
        return FULL
    return LIGHT


def release() -> str:
    """Return the installed version."""
    return version(distribution())


def _missing(extra: str) -> list[str]:
    return [module for module in EXTRAS[extra] if not _is_there(module)]


def _is_there(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # an import hook forbids it
        return False


def is_installed(extra: str) -> bool:
    """Return whether all the libraries of an extra are there, without importing any."""
    return not _missing(extra)


def require(extra: str, purpose: str) -> None:
    """Raise `InputError`, with the command that installs it, unless an extra is installed.

    The command names the libraries and not `secure-fed[extra]`, so it works however secure-fed was
    installed, and never asks a package index for a project of that name.

    Args:
        extra: A key of `EXTRAS`.
        purpose: What needs the extra, as the subject of a sentence, such as "Writing ONNX".
    """
    if missing := _missing(extra):
        command = shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra].values()])
        raise InputError(
            f"{purpose} needs the extra {distribution()}[{extra}], and this Python lacks "
            f"{missing[0]}; install it with: {command}"
        )


@contextmanager
def needing_extras(purpose: str) -> Iterator[None]:
    """Turn the failure to import a library of an extra into the error that `require` raises."""
    try:
        yield
    except ModuleNotFoundError as error:
        for extra, modules in EXTRAS.items():
            if (error.name or "").partition(".")[0] in modules:
                require(extra, purpose)
        raise


class DeferredModule:
    """A module that is imported when one of its names is first used, for this `purpose`."""

    def __init__(self, name: str, purpose: str) -> None:
        self._name, self._purpose = name, purpose

    def __getattr__(self, attribute: str) -> object:
        if (module := sys.modules.get(self._name)) is None or not hasattr(module, attribute):
            with needing_extras(self._purpose):
                module = import_module(self._name)
        return getattr(module, attribute)
