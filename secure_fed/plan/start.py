"""The earlier model that `model.start_from` names: its file, and whether it fits a study."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from secure_fed.errors import InputError
from secure_fed.storage import MODEL_FILE, SIGNED_MODEL_FILE, open_tensors

MODEL_FORMAT = 1
_MOST_DIFFERENCES = 12

# Keys that change neither what a model's inputs and outputs mean, nor its network.
_FREE_IN_DATA = {"reviewed", "id", "patient", "image", "reader", "prevalence", "columns"}
_FREE_IN_MODEL = {"start", "initial_scale"}


def sha256_of(path: Path) -> str:
    """In hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def start_file(given: Path) -> Path:
    """The model in a run's folder, or that file itself."""
    path = given / MODEL_FILE if given.is_dir() else given
    if not path.is_file():
        raise InputError(
            f"model.start_from needs {path}, which does not exist; give a finished run's folder, "
            "or have the coordinator pin that model with `secure-fed enroll STUDY`"
        )
    if given.is_dir() and tells_of_private_target(path):
        raise InputError(
            f"{path} was adapted to a private target, and a start model goes to every site; set "
            f"model.start_from to {given / SIGNED_MODEL_FILE}, which is from before that, or to "
            "the adapted file itself if the target may now be revealed"
        )
    return path


def tells_of_private_target(path: Path) -> bool:
    """Whether this is the model that a coordinator kept from the sites."""
    signed = path.with_name(SIGNED_MODEL_FILE)
    return signed.is_file() and sha256_of(signed) != sha256_of(path)


def notes_of(path: Path) -> dict[str, Any]:
    """What the file says of its data and its network."""
    with open_tensors(path, MODEL_FORMAT, "np") as (_, notes):
        if all(isinstance(notes.get(key), dict) for key in ("data", "model")):
            columns = notes["data"].get("columns", {})
            if isinstance(columns, dict) and all(isinstance(c, dict) for c in columns.values()):
                return notes
    raise InputError(
        f"model.start_from is {path}, which holds no network; give the {MODEL_FILE} of a run "
        "that trained one"
    )


def check_fit(path: Path, agreed: Mapping[str, Any]) -> None:
    """Raises `InputError` with each way in which the model's data or network differs."""
    found = list(_differences(notes_of(path), agreed))
    if len(found) > _MOST_DIFFERENCES:
        found[_MOST_DIFFERENCES:] = [f"{len(found) - _MOST_DIFFERENCES} more keys differ"]
    if found:
        raise InputError(
            f"model.start_from does not fit this study: {'; '.join(found)}. Give these keys the "
            "earlier study's values, or remove model.start_from"
        )
    if agreed.get("target", {}).get("private") and tells_of_private_target(path):
        raise InputError(
            f"{path} was adapted to a private target, and target.private is still set; set "
            f"model.start_from to {path.with_name(SIGNED_MODEL_FILE)}"
        )


def _differences(notes: Mapping[str, Any], agreed: Mapping[str, Any]) -> Iterator[str]:
    yield from _unequal("data", notes["data"], agreed["data"], _FREE_IN_DATA)
    before, now = notes["data"].get("columns", {}), agreed["data"]["columns"]
    for name in sorted(before.keys() | now.keys()):
        if name in before and name in now:
            yield from _unequal(f"data.columns.{name}", before[name], now[name], {"missing"})
        else:
            yield f"only {'this study' if name in now else 'the model'} has the column {name!r}"
    # An object's name holds only in its own process, so there the tensors alone must tell.
    is_object = any(
        str(each["model"].get("extractor")).startswith("python:") for each in (notes, agreed)
    )
    free = _FREE_IN_MODEL | ({"extractor"} if is_object else set())
    yield from _unequal("model", notes["model"], agreed["model"], free)


def _unequal(
    section: str, before: Mapping[str, Any], now: Mapping[str, Any], free: set[str]
) -> Iterator[str]:
    for key in sorted((before.keys() | now.keys()) - free):
        if before.get(key) != now.get(key):
            old, new = (f"{keys[key]!r:.120}" if key in keys else "unset" for keys in (before, now))
            yield f"{section}.{key} is {old} in the model and {new} here"
