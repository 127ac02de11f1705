"""The earlier model that `model.start_from` names: its file, and whether it fits a study."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from secure_fed.errors import InputError
from secure_fed.plan.model_file import model_file, notes_of
from secure_fed.storage import MODEL_FILE
from secure_fed.study.keys.backbones import DINOV2
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.settings import ModelKeys

_MOST_DIFFERENCES = 12

# Keys that change neither what a model's inputs and outputs mean, nor its network.
_FREE_IN_DATA = {
    *("reviewed", "id", "patient", "image", "reader", "prevalence", "columns"),
    *("cells", "label_missing", "pixel_rules", "mask_ignored"),
}
_FREE_IN_MODEL = {"start", "initial_scale", "pretraining"}


def start_file(given: Path) -> Path:
    """Return the model file that `model.start_from` names. Raise `InputError` if it is gone."""
    if not (path := model_file(given)).is_file():
        raise InputError(
            f"model.start_from needs {path}, which does not exist; give a finished run's folder, "
            "or have the coordinator pin that model with `secure-fed enroll STUDY`"
        )
    return path


def check_fit(path: Path, data: Data, model: ModelKeys) -> None:
    """Raise `InputError` if the file's data or network differs from the study's."""
    notes = notes_of(path)
    try:
        theirs = _compared(Data(**notes["data"]), ModelKeys(**notes["model"]))
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"model.start_from is {path}, which holds no network; give the {MODEL_FILE} of a run "
            "that trained one"
        ) from None
    found = list(_differences(theirs, _compared(data, model)))
    if len(found) > _MOST_DIFFERENCES:
        found[_MOST_DIFFERENCES:] = [f"{len(found) - _MOST_DIFFERENCES} more keys differ"]
    if found:
        raise InputError(
            f"model.start_from does not fit this study: {'; '.join(found)}. Give these keys the "
            "earlier study's values, or remove model.start_from"
        )


def _compared(data: Data, model: ModelKeys) -> dict[str, Any]:
    local = {"encoding", *(("image_size", "channels") if data.kind != "images" else ())}
    is_muted = model.name == DINOV2 and model.colour == "muted"
    unread = {"weights", "start_from", *(() if is_muted else ("colour",))}
    return {
        "data": data.model_dump(mode="json", exclude=local, exclude_none=True),
        "model": model.model_dump(mode="json", exclude=unread, exclude_none=True),
    }


def _differences(notes: Mapping[str, Any], agreed: Mapping[str, Any]) -> Iterator[str]:
    yield from _unequal("data", notes["data"], agreed["data"], _FREE_IN_DATA)
    before, now = notes["data"]["columns"], agreed["data"]["columns"]
    for name in sorted(before.keys() | now.keys()):
        if name in before and name in now:
            yield from _unequal(f"data.columns.{name}", before[name], now[name], {"missing"})
        else:
            yield f"only {'this study' if name in now else 'the model'} has the column {name!r}"
    # A Python object's name is valid only in its own process, so only its tensors are compared.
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
