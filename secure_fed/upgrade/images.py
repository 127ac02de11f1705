"""How a model of format 1 reads its images."""

from typing import Any

# With no window, each array took the first of three scales that held it. Images that lost their
# contrast were only warned of. A rescaled negative was windowed in its own values, unit or none.
_RULES = {
    "array_windows": [[0.0, 1.0], [-1.0, 1.0], [0.0, 255.0]],
    "refuses_other_scales": False,
    "rescale_is_unit": True,
}


def earlier_images(keys: dict[str, Any]) -> dict[str, Any]:
    """Add to a stored `[data]` section the rules by which its model gives the same predictions."""
    return keys | {"pixel_rules": dict(_RULES)} if keys.get("kind") == "images" else keys
