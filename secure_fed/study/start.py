"""Pin the model that a study starts from: its digest, and the privacy that its run recorded."""

import os
from pathlib import Path
from typing import Any

from secure_fed.errors import InputError
from secure_fed.plan.start import check_fit, notes_of, sha256_of, start_file
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.schema.draft import Document, lookup
from secure_fed.storage import read_json
from secure_fed.study.binding import RUN_FILE, Binding
from secure_fed.study.checks import validate
from secure_fed.study.resolved import Resolved

_METRICS = "metrics.json", 1


def resolve(document: Document) -> Resolved:
    """`validate`. A study that names a start model, and does not pin it, gets that file's pin."""
    given, pin = (lookup(document, "model", key) for key in ("start_from", "start"))
    resolved = validate(document)
    if (given or pin) and not (resolved.method.network and resolved.method.can_continue):
        raise InputError(
            f"method {resolved.method.name} works its model out afresh, so it cannot start from "
            "another; remove model.start_from and model.start, or use another method"
        )
    if pin or not isinstance(given, str | os.PathLike):
        return resolved
    path = start_file(Path(given))
    check_fit(path, resolved.agreed_keys)
    return validate(document | {"model": document["model"] | {"start": pin_of(path)}})


def pin_of(path: Path) -> Document:
    """The keys of `[model.start]`. A model's file does not say how it was made; its folder does."""
    pin: Document = {"sha256": sha256_of(path), "privacy": "unknown"}
    notes, folder = notes_of(path), path.parent
    for record in (folder / COORDINATOR / RUN_FILE, folder / RUN_FILE):
        if record.is_file():
            binding = Binding.read(record)
            if all(lookup(binding.study, key) == notes[key] for key in ("data", "model")):
                return pin | {"study": binding.study_digest} | _privacy(binding.study, folder)
    return pin


def _privacy(study: Document, folder: Path) -> Document:
    """Of the earlier run and of all that it started from, which add up."""
    own, earlier = study["privacy"], lookup(study, "model", "start") or {"privacy": "dp"}
    if "epsilon" not in own:
        return {"privacy": "none"}
    if earlier["privacy"] != "dp":
        return {"privacy": earlier["privacy"]}
    is_by_patient = "patient" in study["data"] and earlier.get("unit", "patient") == "patient"
    is_shared = own.get("noise") == "shared"
    keys: dict[str, Any] = {"privacy": "dp", "unit": "patient" if is_by_patient else "row"}
    keys |= {key: own[key] + earlier.get(key, 0) for key in ("epsilon", "delta")}
    if not (is_shared or earlier.get("shared_noise")):
        return keys
    alone, metrics = None if is_shared else own["epsilon"], folder / _METRICS[0]
    if is_shared and metrics.is_file():
        alone = read_json(metrics, _METRICS[1]).get("epsilon_if_all_collude")
    before = earlier.get("epsilon", 0)
    if earlier.get("shared_noise"):
        before = earlier.get("epsilon_if_all_collude")
    if alone is not None and before is not None:
        keys["epsilon_if_all_collude"] = round(alone + before + 0.005, 2)  # upwards
    return keys | {"shared_noise": True}
