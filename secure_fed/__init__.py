"""Train one model across sites, with a coordinator that sees only sums.

The names here are the whole Python API. Each is imported on first use, so a program that runs no
network does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from secure_fed.app.callbacks import RoundFigures
    from secure_fed.app.drafting.from_python import draft
    from secure_fed.app.evaluation import evaluate
    from secure_fed.app.export import export
    from secure_fed.app.runs import Run, simulate
    from secure_fed.app.sweeps.sweep import sweep
    from secure_fed.errors import InputError, SecureFedError
    from secure_fed.learning.loading import load_model
    from secure_fed.learning.model import Model
    from secure_fed.study.study import Study
    from secure_fed.sums import secure_sum

__all__ = [
    "InputError",
    "Model",
    "RoundFigures",
    "Run",
    "SecureFedError",
    "Study",
    "draft",
    "evaluate",
    "export",
    "load_model",
    "secure_sum",
    "simulate",
    "sweep",
]

_HOMES = {
    "InputError": "errors",
    "Model": "learning.model",
    "RoundFigures": "app.callbacks",
    "Run": "app.runs",
    "SecureFedError": "errors",
    "Study": "study.study",
    "draft": "app.drafting.from_python",
    "evaluate": "app.evaluation",
    "export": "app.export",
    "load_model": "learning.loading",
    "secure_sum": "sums",
    "simulate": "app.runs",
    "sweep": "app.sweeps.sweep",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'secure_fed' has no attribute {name!r}")
    from secure_fed.extras import needing_extras

    with needing_extras(f"secure_fed.{name}"):
        return getattr(import_module(f"secure_fed.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
