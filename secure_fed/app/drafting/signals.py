"""Survey `.npz` files of signals or embeddings: their shape, labels, patients and scales."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from secure_fed.app.drafting.choice import Choice
from secure_fed.app.drafting.events import event_last
from secure_fed.app.drafting.images import survey_array_labels
from secure_fed.app.drafting.signal_scales import settle_scales
from secure_fed.app.drafting.survey import Survey, classes_of, rarest
from secure_fed.data.array_file import ArrayArchive
from secure_fed.data.arrays import patients_in
from secure_fed.data.signals import arranged, prepared
from secure_fed.errors import InputError, Problems
from secure_fed.study.defaults import epochs_on_signals
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.signal_keys import MAX_CHANNELS, MAX_STEPS, MIN_STEPS, is_window
from secure_fed.study.keys.spelling import normalise
from secure_fed.tasks import TASKS

_PEOPLE = ("patient", "subject", "person", "participant", "user", "group")
_PATIENT_NAMES = [f"{who}{end}" for who in _PEOPLE for end in ("", "s", "_id", "_ids")]
_SAMPLED_VALUES, _FEWEST_SAMPLED = 2**23, 20  # of all parties together, and of each
_CLEARLY_LONGER = 2


def survey_signals(sites: Sequence[Path], target: Path | None, choice: Choice, kind: str) -> Survey:
    """Find what a study needs to know of files whose `data.kind` is `signals` or `tensors`."""
    if choice.time or choice.left_out or choice.window or len(choice.labels) > 1:
        raise InputError(
            "--time, --leave-out, --window and a second --label are not for arrays of signals or "
            "embeddings; leave them out, and give --task if the labels are not classes"
        )
    label, problems, found = next(iter(choice.labels), None), Problems(), list[ArrayArchive]()
    for path in [*sites, *([target] if target else [])]:
        if path.suffix.lower() != ".npz" or path.is_dir():
            problems.add(f"{path} is no .npz file; save signals or embeddings with numpy.savez")
            continue
        with problems.gather():
            found.append(ArrayArchive(path, "train", label))
    problems.raise_any()
    at_sites = found[: len(sites)]
    shape = _window_shape(at_sites, choice.channels) if kind == "signals" else _row_shape(found[0])
    outline = Data.model_validate({"kind": kind, "shape": shape})
    for archive in found:
        with problems.gather():
            _check_rows(archive, outline)
    problems.raise_any()
    survey = _survey_labels(at_sites, choice)
    survey.label, survey.shape = label, shape
    survey.id = next(filter(found[0].find, ("id", "ids")), None)
    survey.remarks.append(
        f"each row is taken as a window of {shape[0]} channel{'s' * (shape[0] > 1)} and "
        f"{shape[1]} steps; if not, give --kind or --channels"
        if kind == "signals"
        else f"each row is taken as an embedding of {math.prod(shape)} values; if not, give --kind"
    )
    _survey_patients(survey, at_sites, choice.patient, is_signal=kind == "signals")
    if target:
        _survey_target(survey, found[-1])
    count = max(_FEWEST_SAMPLED, _SAMPLED_VALUES // len(found) // math.prod(shape))
    samples = {each.path: np.asarray(arranged(each.sample(count), shape)) for each in found}
    settle_scales(survey, samples, target, choice.scaling, is_signal=kind == "signals")
    return survey


def _row_shape(archive: ArrayArchive) -> list[int]:
    return [size for size in archive.shape[1:] if size > 1] or [1]


def _window_shape(sites: Sequence[ArrayArchive], channels: int | None) -> list[int]:
    """Return the channels and steps that most sites have. Steps are the longer axis."""
    shapes = [tuple(sorted(own if len(own) > 1 else [1, *own])) for own in map(_row_shape, sites)]
    shape = list(Counter(shapes).most_common(1)[0][0])
    example = sites[shapes.index(tuple(shape))]
    stated = f"{example.where} has shape {example.shape}"
    if channels and channels not in shape:
        raise InputError(f"--channels is {channels}, but {stated}; give one of a window's axes")
    if channels:
        shape = shape if shape[0] == channels else shape[::-1]
    elif len(shape) == 2 and shape[0] < shape[1] < _CLEARLY_LONGER * shape[0]:
        raise InputError(
            f"{stated}, and it is not plain which axis is the channels; give --channels"
        )
    if not is_window(shape):
        raise InputError(
            f"{stated}; save signals as (windows, channels, steps), with up to {MAX_CHANNELS:,} "
            f"channels and {MIN_STEPS} to {MAX_STEPS:,} steps"
        )
    return shape


def _check_rows(archive: ArrayArchive, outline: Data) -> None:
    """Raise `InputError` for a row that a run would refuse."""
    start = 0
    for piece in archive.pieces():
        prepared(piece, outline, lambda row: f"{archive.where}[{start + row}]")  # noqa: B023
        start += len(piece)


def _survey_labels(sites: Sequence[ArrayArchive], choice: Choice) -> Survey:
    if not TASKS[choice.task].has_classes:
        return survey_array_labels(sites, choice)
    labels = [site.labels() for site in sites]
    for site, own in zip(sites, labels, strict=True):
        for blank in {"", "nan"} & set(own):
            raise InputError(
                f"{site.path}: {site.label_name}[{own.index(blank)}] is no label; remove a site's "
                "unlabelled rows"
            )
    counts = sum(map(Counter, labels), Counter[str]())
    classes, remarks = event_last(classes_of(counts, "the label"), "the label", choice)
    return Survey(list(map(len, labels)), classes, remarks=remarks, rarest_share=rarest(counts))


def _survey_patients(
    survey: Survey, sites: Sequence[ArrayArchive], given: str | None, *, is_signal: bool
) -> None:
    name = given or next((n for n in _PATIENT_NAMES if any(site.find(n) for site in sites)), None)
    if name is None:
        if is_signal:
            survey.remarks.append(
                "no array names patients, so each window is held out and protected by itself; to "
                "protect whole patients, save each window's patient in an array named 'patient'"
            )
        return
    people = [len(np.unique(patients_in(site, name))) for site in sites]
    if not given and max(people) == 1:
        survey.remarks.append(
            f"each site has one value of {name!r}, so each row is held out and protected by itself"
        )
        return
    if is_signal:
        survey.epochs = epochs_on_signals(sum(survey.site_rows) / len(sites))
    survey.patient, survey.site_rows = name, people
    if not given:
        survey.remarks.append(
            f"the array {name!r} is taken to name patients, whose rows are held out and protected "
            "together; if it does not, remove data.patient, and let each site's rows count rows"
        )


def _survey_target(survey: Survey, target: ArrayArchive) -> None:
    survey.target_rows, survey.target_labelled = target.shape[0], target.has_labels
    if target.has_labels and "task" not in survey.task_keys:
        known = set(map(normalise, survey.classes))
        survey.target_labelled = not known.isdisjoint(map(normalise, set(target.labels())))
    if target.has_test_set:
        survey.evaluation = target.path
