"""Put the package in a folder of this distribution's own, which its .pth file adds to the path.

The two distributions then share no file, so removing one leaves the other whole. Where both are
installed, Python finds the full one first.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_BESIDE_THE_PACKAGE = ("clients", "coordinator", "protocols", "threat_models")


class SourceHook(BuildHookInterface):
    """It takes the top-level folders themselves, and never the links to them."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Called before a wheel is built."""
        root = Path(self.root).parent
        parts = {path.name: path for path in (root / "secure_fed").iterdir()}
        parts |= {name: root / name for name in _BESIDE_THE_PACKAGE}
        parts.pop("__pycache__", None)
        for name, path in parts.items():
            build_data["force_include"][str(path)] = f"secure_fed_light/secure_fed/{name}"
