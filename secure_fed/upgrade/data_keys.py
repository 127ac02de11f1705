"""The `[data]` section of a model or a log that an earlier release wrote."""

from typing import Any

# Format 1 left these keys out while they had these values.
_LEFT_OUT = {"classes": [], "task": "classification", "scaled": True}


def earlier_data(keys: dict[str, Any]) -> dict[str, Any]:
    """Today's keys for that section, with the defaults of its own release filled in."""
    return _LEFT_OUT | keys
