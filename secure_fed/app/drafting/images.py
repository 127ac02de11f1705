"""Survey `.npz` files."""

import math
from collections.abc import Sequence
from pathlib import Path

from secure_fed.app.drafting.survey import Survey, classes_of
from secure_fed.data.npz_file import ImageArchive
from secure_fed.errors import Problems

_SIZES = (16, 64)  # the small CNN needs the first, and gains little beyond the second


def survey_images(sites: Sequence[Path], target: Path | None) -> Survey:
    problems, shapes = Problems(), []
    labels: dict[str, None] = {}
    for path in sites:
        with problems.gather():
            archive = ImageArchive(path, "train")
            shapes.append(archive.images().shape)
            labels |= dict.fromkeys(archive.labels(shapes[-1][0]))
    if target:
        with problems.gather():
            archive = ImageArchive(target, "train")
            shapes.append(archive.images().shape)
    problems.raise_any()
    survey = Survey([shape[0] for shape in shapes[: len(sites)]], classes_of(labels, "y"))
    longest = max(max(shape[2:]) for shape in shapes)
    survey.image_size = min(max(8 * math.ceil(longest / 8), _SIZES[0]), _SIZES[1])
    survey.channels = max(shape[1] for shape in shapes)
    if target:
        survey.target_rows, survey.target_labelled = shapes[-1][0], archive.has_labels
        survey.evaluation = target if archive.has_test_set else None
    return survey
