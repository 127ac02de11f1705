"""The `[data]` section of a model or a log that an earlier release wrote."""

from typing import Any

# Format 1 left these keys out while they had these values.
_LEFT_OUT = {"classes": [], "task": "classification", "scaled": True}

# With no window, each array took the first of three scales that held it. Images that lost their
# contrast were only warned of. A rescaled negative was windowed in its own values, unit or none.
_PIXEL_RULES = {
    "array_windows": [[0.0, 1.0], [-1.0, 1.0], [0.0, 255.0]],
    "refuses_other_scales": False,
    "rescale_is_unit": True,
}


def earlier_data(keys: dict[str, Any]) -> dict[str, Any]:
    """Return that section in today's keys, with the defaults of its own release filled in.

    Format 1 took a table's cells as they were stored, and not as they are shown.
    """
    rules = {"pixel_rules": dict(_PIXEL_RULES)} if keys.get("kind") == "images" else {}
    return _LEFT_OUT | {"cells": "stored"} | keys | rules
