"""Survey `.npz` files and folders of images."""

import math
from collections.abc import Sequence
from pathlib import Path

from secure_fed.app.drafting.survey import Survey, classes_of
from secure_fed.data.image_folder import ImageFolder
from secure_fed.data.npz_file import ImageArchive
from secure_fed.errors import Problems
from secure_fed.schema.spelling import normalise

_SIZES = (16, 64)  # the small CNN needs the first, and gains little beyond the second


def _look(path: Path, *, labelled: bool) -> tuple[tuple[int, ...], list[str]]:
    """(images, channels, height, width) at their largest, and the labels if there are any."""
    if path.is_dir():
        folder = ImageFolder(path)
        if labelled and "" in folder.labels:
            name = folder.names[folder.labels.index("")]
            raise folder.error(name, "is in no class's folder; give a site a folder for each class")
        shapes = zip(*map(folder.shape, folder.names), strict=True)
        return (len(folder.names), *map(max, shapes)), [label for label in folder.labels if label]
    archive = ImageArchive(path, "train")
    shape = archive.images().shape
    return shape, archive.labels(shape[0]) if labelled or archive.has_labels else []


def survey_images(sites: Sequence[Path], target: Path | None) -> Survey:
    problems, found = Problems(), []
    for path in [*sites, *([target] if target else [])]:
        with problems.gather():
            shape, labels = _look(path, labelled=path is not target)
            found.append((shape, dict.fromkeys(labels)))
    problems.raise_any()
    shapes, at_sites = [shape for shape, _ in found], found[: len(sites)]
    classes = classes_of((label for _, own in at_sites for label in own), "the label")
    survey = Survey([shape[0] for shape, _ in at_sites], classes)
    longest = max(max(shape[2:]) for shape in shapes)
    if longest <= _SIZES[1]:
        survey.image_size = max(8 * math.ceil(longest / 8), _SIZES[0])
    else:  # the size is left to follow the model
        survey.remarks.append(
            f"the images are up to {longest} pixels wide, and the default network sees them at 32; "
            "for photographs, set model.name to resnet18, which is pretrained"
        )
    survey.channels = max(shape[1] for shape in shapes)
    if target:
        survey.target_rows = shapes[-1][0]
        survey.target_labelled = not set(map(normalise, classes)).isdisjoint(
            map(normalise, found[-1][1])
        )
        if target.is_file() and ImageArchive(target, "train").has_test_set:
            survey.evaluation = target
    return survey
