"""Pin the model that a study starts from: its SHA-256, and the privacy that its own plan gave."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from secure_fed.errors import InputError
from secure_fed.plan.model_file import notes_of
from secure_fed.plan.plan import digest_of
from secure_fed.plan.start import check_fit, start_file
from secure_fed.storage import SIGNED_MODEL_FILE, sha256_of
from secure_fed.study.checks import validate
from secure_fed.study.keys.draft import Document, lookup
from secure_fed.study.keys.settings import StartKeys
from secure_fed.study.resolved import Resolved
from secure_fed.upgrade.models import with_origin
from secure_fed.upgrade.plans import plan_of_any_format


def resolve(document: Document) -> Resolved:
    """Validate a study. If it names a start model without pinning it, add that file's pin."""
    given, pin = (lookup(document, "model", key) for key in ("start_from", "start"))
    resolved = validate(document)
    if (given or pin) and not resolved.method.can_continue:
        raise InputError(
            f"method {resolved.method.name} fits its model from scratch, so it cannot start from "
            "another; remove model.start_from and model.start, or use another method"
        )
    settings = resolved.settings
    if not isinstance(given, str | os.PathLike) or (pin and not Path(given).exists()):
        return resolved  # a site has the pin alone
    path = start_file(Path(given))
    if settings.model.start:
        _check_pin(settings.model.start, path)
        return resolved
    check_fit(path, settings.data, settings.model)
    return validate(document | {"model": document["model"] | {"start": pin_of(path)}})


def pin_of(path: Path) -> Document:
    """Return the keys of `[model.start]` for a model, from the plan that its file holds."""
    notes = with_origin(path, notes_of(path))
    if notes.get("target") == "private":
        raise InputError(
            f"{path} was adapted to a private target, and a start model goes to every site; set "
            f"model.start_from to that run's {SIGNED_MODEL_FILE}, which is from before that"
        )
    pin: Document = {"sha256": sha256_of(path), "saw_target": notes.get("target") != "unseen"}
    if (agreed := notes.get("plan")) is None:
        return pin | {"privacy": "unknown"}
    try:
        return pin | {"study": digest_of(agreed).hex()} | _privacy(agreed)
    except (LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged: its plan is not whole; restore it") from None


def _check_pin(pinned: StartKeys, path: Path) -> None:
    """Raise `InputError` if the pin claims more privacy than the model's file records."""
    if sha256_of(path) != pinned.sha256:
        return  # the coordinator refuses that before it starts, and `enroll` can replace the pin
    true = StartKeys(**pin_of(path))
    claims = pinned.privacy == "dp" and (
        true.privacy != "dp"
        or (pinned.unit, true.unit) == ("patient", "row")
        or pinned.shared_noise < true.shared_noise
        or any(
            (getattr(pinned, key) or math.inf) < (getattr(true, key) or 0)
            for key in ("epsilon", "delta", "epsilon_if_all_collude")
        )
    )
    if claims or pinned.saw_target < true.saw_target:
        raise InputError(
            f"model.start claims more privacy than {path} had; pin it again with "
            "`secure-fed enroll STUDY --replace`"
        )


def _privacy(agreed: Mapping[str, Any]) -> Document:
    """Return the composed privacy of the earlier run and of all runs that it started from."""
    own, earlier = agreed["privacy"], agreed["model"].get("start", {"privacy": "dp"})
    if "epsilon" not in own:
        return {"privacy": "none"}
    if earlier["privacy"] != "dp":
        return {"privacy": earlier["privacy"]}
    is_by_patient = "patient" in agreed["data"] and earlier.get("unit", "patient") == "patient"
    is_shared = own.get("noise") == "shared"
    keys: Document = {"privacy": "dp", "unit": "patient" if is_by_patient else "row"}
    keys |= {key: own[key] + earlier.get(key, 0) for key in ("epsilon", "delta")}
    if not (is_shared or earlier.get("shared_noise")):
        return keys
    before = earlier.get("epsilon", 0)
    if earlier.get("shared_noise"):
        before = earlier.get("epsilon_if_all_collude")
    if before is not None:
        alone = _epsilon_if_all_collude(agreed) if is_shared else own["epsilon"]
        keys["epsilon_if_all_collude"] = math.ceil(100 * (alone + before)) / 100
    return keys | {"shared_noise": True}


def _epsilon_if_all_collude(agreed: Mapping[str, Any]) -> float:
    from secure_fed.privacy.accounting import plan_privacy  # it loads SciPy

    plan = plan_of_any_format(agreed)
    return max(plan_privacy(plan, site).epsilon_alone for site in plan.sites)
