"""The `[data]` section of a model or a log that an earlier release wrote."""

from typing import Any

from secure_fed.upgrade.images import earlier_images

# Format 1 left these keys out while they had these values.
_LEFT_OUT = {"classes": [], "task": "classification", "scaled": True}


def earlier_data(keys: dict[str, Any]) -> dict[str, Any]:
    """Today's keys for that section, with the defaults of its own release filled in.

    Format 1 took a table's cells as they were stored, and not as they are shown.
    """
    return earlier_images(_LEFT_OUT | {"cells": "stored"} | keys)
