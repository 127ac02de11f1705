"""Read a `metrics.json` of format 1, which called a phase of a sum a leg."""

from typing import Any

from secure_fed.upgrade.studies import PHASES


def upgraded_metrics(keys: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a `metrics.json` of any format, under their current names."""
    for dropout in (each for step in keys["steps"] for each in step["dropouts"]):
        if "leg" in dropout:
            dropout["phase"] = PHASES[dropout.pop("leg")]
    return keys
