"""Read models of format 1, which hold no plan, and the checkpoints of unfinished runs."""

import hashlib
import json
import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from secure_fed.errors import InputError
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.storage import CHECKPOINT_FILE, SIGNED_MODEL_FILE, open_tensors, sha256_of
from secure_fed.study.keys.backbones import FIXED, RESNETS
from secure_fed.upgrade.data_keys import earlier_data
from secure_fed.upgrade.run_state import LAST_CHECKPOINT_FORMAT, is_earlier

_NEVER_SAW_A_TARGET = ("fedavg", "copa-dg", "fedsgd", "centroids")  # unless they were adapted


def earlier_model(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `[model]` section, with the defaults of its own release filled in."""
    if keys["name"] not in RESNETS:
        return {name: value for name, value in keys.items() if name != "pretraining"}
    statistics = {} if keys["norm"] == "fixed" else {"statistics": "batch"}
    return {"pretraining": "timm", **statistics, **keys}


def upgraded_notes(notes: dict[str, Any]) -> dict[str, Any]:
    """Return the notes of a model's file of any format, with today's keys."""
    if notes["format"] != 1 or "data" not in notes:
        return notes
    network = {"model": earlier_model(notes["model"])} if "model" in notes else {}
    return notes | network | {"data": earlier_data(notes["data"])}


def stopped_checkpoint(run: Path) -> Path | None:
    """Return the checkpoint of a run that an earlier release left unfinished, if there is one."""
    path = run / COORDINATOR / CHECKPOINT_FILE
    return path if path.is_file() and _stopped_plan(path) else None


def checkpoint_notes(path: Path) -> dict[str, Any]:
    """Return the notes that the last model of a stopped run would have had."""
    if not (agreed := _stopped_plan(path)):
        raise InputError(f"{path} is a checkpoint, and no model; finish its run with --resume")
    with open_tensors(path, LAST_CHECKPOINT_FORMAT, "np") as (_, progress):
        has_learnt = any(step["is_sum"] and not step["failure"] for step in progress["steps"])
    if not (has_learnt and "model" in agreed):
        raise InputError(
            f"the run of {path} stopped before it had a model, and cannot resume in this release; "
            "run its study again"
        )
    return upgraded_notes({key: agreed[key] for key in ("format", "data", "model")})


def _stopped_plan(checkpoint: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        agreed: dict[str, Any] = json.loads(checkpoint.with_name("run.json").read_bytes())["study"]
        return agreed if is_earlier(agreed) else None
    return None


def with_origin(path: Path, notes: dict[str, Any]) -> dict[str, Any]:
    """Return a model's notes with the keys `plan` and `target`, which today's models have.

    An earlier model's plan is believed only if a log beside it records that very file. Otherwise
    it is None, and the model may have seen any target.
    """
    if notes["format"] != 1:
        return notes
    found, signed = sha256_of(path), path.with_name(SIGNED_MODEL_FILE)
    agreed = _stopped_plan(path) if path.name == CHECKPOINT_FILE else _plan_that_made(path, found)
    if agreed is None:
        is_withheld = signed.is_file() and sha256_of(signed) != found
        return notes | {"plan": None, "target": "private" if is_withheld else "seen"}
    is_adapted = was_adapted(agreed) and not agreed["target"].get("private")
    is_unseen = agreed["method"] in _NEVER_SAW_A_TARGET and "start" not in agreed["model"]
    return notes | {"plan": agreed, "target": "unseen" if is_unseen and not is_adapted else "seen"}


def _plan_that_made(path: Path, sha256: str) -> dict[str, Any] | None:
    logs = path.parent / COORDINATOR / "transcript.sqlite", path.with_name("ledger.sqlite")
    for log in filter(Path.is_file, logs):
        with (
            suppress(sqlite3.Error, msgspec.MsgspecError, ValueError, LookupError, TypeError),
            closing(sqlite3.connect(f"{log.resolve().as_uri()}?mode=ro", uri=True)) as db,
        ):
            ((study, digest),) = db.execute("SELECT study, study_digest FROM header").fetchall()
            query = "SELECT kind, sha256, evidence FROM entries WHERE kind IN ('End', 'Farewell')"
            models = {_model_in(*row) for row in db.execute(query)}
            if sha256 in models and hashlib.sha256(study.encode()).hexdigest() == digest:
                return dict(json.loads(study))
    return None


def _model_in(kind: str, sha256: str, evidence: str) -> str:
    """Return the final model's SHA-256, from a transcript's end or a ledger's last message."""
    if kind == "End":
        return sha256
    _, content, _ = msgspec.msgpack.decode(bytes.fromhex(evidence))
    return bytes(msgspec.msgpack.decode(content)["payload"]).hex()


def was_adapted(agreed: Mapping[str, Any]) -> bool:
    """Return whether an earlier release adapted this plan's head to the target at the end."""
    target, model, data = agreed.get("target"), agreed.get("model"), agreed["data"]
    if target is None or model is None or "adapt" in target:
        return bool(target and target.get("adapt"))
    is_fixed = model["name"] in FIXED or (model["name"] in RESNETS and "pretraining" in model)
    is_tuned = agreed["method"] in ("copa", "gala") and (is_fixed or "epsilon" in agreed["privacy"])
    suits = data["kind"] != "table" and "task" not in data and model.get("freeze") == "all"
    return suits and (is_tuned or agreed["method"] in ("fedsgd", "centroids"))
