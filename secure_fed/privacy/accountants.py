"""Opacus's RDP and PRV accountants, without torch.

They compute with numpy and scipy alone. But `import opacus` loads torch, and so does their base
class, for a type annotation. So their folder is loaded as a package of its own, with a base class
that only holds the history. A test compares their answers with those of a plain import.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = "secure_fed_opacus_accountants"


class _History:
    def __init__(self) -> None:
        self.history: list[tuple[float, float, int]] = []


def _load(module: str) -> Any:
    if _PACKAGE not in sys.modules:
        opacus = find_spec("opacus")
        if opacus is None or opacus.origin is None:
            raise ModuleNotFoundError("No module named 'opacus'", name="opacus")
        package, base = ModuleType(_PACKAGE), ModuleType(f"{_PACKAGE}.accountant")
        package.__path__ = [str(Path(opacus.origin).with_name("accountants"))]
        vars(base)["IAccountant"] = _History
        sys.modules.update({package.__name__: package, base.__name__: base})
    return import_module(f"{_PACKAGE}.{module}")


def are_installed() -> bool:
    """The light distribution lacks them, since pip would bring torch with Opacus."""
    return bool(find_spec("opacus") and find_spec("scipy"))


def rdp_accountant() -> Any:
    """A new `opacus.accountants.RDPAccountant`."""
    return _load("rdp").RDPAccountant()


def prv_accountant() -> Any:
    """A new `opacus.accountants.PRVAccountant`."""
    return _load("prv").PRVAccountant()
