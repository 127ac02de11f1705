"""Survey images that have masks, and choose the sizes at which a network should see them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from secure_fed.app.drafting import image_sets
from secure_fed.app.drafting.choice import Choice
from secure_fed.app.drafting.image_sets import ImageSet
from secure_fed.app.drafting.mask_values import SeenMask, classes_in
from secure_fed.app.drafting.survey import Survey
from secure_fed.app.drafting.window import settle_window
from secure_fed.data.mask_folder import MaskFolder
from secure_fed.data.masks import MaskValue, StoredMask, check_mask_size, masks_in
from secure_fed.data.npz_file import ImageArchive
from secure_fed.data.pixels import ImageError
from secure_fed.data.read import kind_of
from secure_fed.errors import InputError, Problems
from secure_fed.plan.unet import GRAIN

_SIZES = (96, 128, 192, 256, 384, 512)
_LEAST_SIZE = 16
_THICK_ENOUGH = 4  # pixels: a structure that is thinner loses its shape
_CROPS = (64, 96, 128)
_CROP_TO_THICKNESS = 16


@dataclass(frozen=True)
class _MaskParty:
    images: ImageSet
    units: int  # images, or patients
    masks: list[SeenMask]  # of a site only
    sides: list[int]  # the longer side of each image that has a mask
    has_masks: bool


def survey_masks(sites: Sequence[Path], target: Path | None, choice: Choice) -> Survey:
    """Find the classes, patients, sizes and window of a study of masks."""
    if choice.labels or choice.event:
        raise InputError(f"--label and --event are not for {choice.task}; leave them out")
    problems, folders, parties = Problems(), dict[Path, MaskFolder](), list[_MaskParty]()
    paths = [*sites, *([target] if target else [])]
    for path in paths:
        with problems.gather():
            if kind_of(path) == "table":
                raise InputError(
                    f"{path} is a table, which holds no masks; give a folder that has images/ and "
                    "masks/"
                )
            if path.is_dir():
                folders[path] = MaskFolder(
                    path, "train", "required" if path in sites else "optional"
                )
    problems.raise_any()
    patient, remarks = choice.patient, []
    if not patient and all(path in folders and all(folders[path].images.folders) for path in sites):
        patient = "1"
        remarks.append(
            "the folders within images/ are taken as patients, whose images are held out and "
            "protected together; if they are not, remove data.patient"
        )
    for path in paths:
        with problems.gather():
            own = patient if path in sites else None
            parties.append(
                _of_folder(path, folders[path], own, is_site=path in sites)
                if path in folders
                else _of_archive(path, own, is_site=path in sites)
            )
    problems.raise_any()
    at_sites, seen = parties[: len(sites)], parties[-1].images if target else None
    masks = [mask for party in at_sites for mask in party.masks]
    classes = classes_in(masks, choice.min_cell)
    survey = Survey([party.units for party in at_sites], classes.names, patient=patient)
    survey.task_keys = {"task": choice.task, "mask_values": classes.values}
    survey.task_keys |= {"mask_ignored": classes.ignored} if classes.ignored else {}
    marked = (
        f"{name!r} ({' or '.join(map(str, own))})"
        for name, own in zip(classes.names, classes.values, strict=True)
    )
    survey.remarks = [f"the masks' classes and values are {', '.join(marked)}", *classes.remarks]
    survey.remarks += [*remarks, *(line for party in parties for line in party.images.remarks)]
    if seen:
        survey.target_rows, survey.target_labelled = seen.shape[0], parties[-1].has_masks
        survey.evaluation = _test_part(seen)
    survey.channels = max(party.images.shape[1] for party in parties)
    side = statistics.median(side for party in at_sites for side in party.sides)
    _choose_sizes(survey, side, [_thickness(masks, own) for own in classes.values[1:]])
    survey.window, remarks = settle_window(
        [party.images for party in at_sites], seen, choice.window
    )
    survey.remarks += remarks
    return survey


def _of_folder(path: Path, folder: MaskFolder, patient: str | None, *, is_site: bool) -> _MaskParty:
    images, masks, sides = image_sets.look_at_files(path, [folder.images]), [], []
    images.has_test_set = folder.has_test_set
    for count, what in (
        (folder.images.skipped, "are not images"),
        (folder.strays, "are masks of no image"),
    ):
        images.remarks += [f"files that {what} are left out: {count} in {path}"] * bool(count)
    for row in range(len(folder.masks)) if is_site else ():
        size = folder.images.shape(row)[1:]
        with folder.opened(row) as mask:
            if mask.codes.shape != size:  # the header's size is from before any EXIF rotation
                check_mask_size(mask, folder.images.pixels(row).values.shape[1:])
        masks.append(SeenMask.of(mask, str(path), partial(folder.error, row)))
        sides.append(max(size))
    units = len(set(folder.patients(patient).tolist())) if patient else images.shape[0]
    return _MaskParty(images, units, masks, sides, any(folder.masks))


def _of_archive(path: Path, patient: str | None, *, is_site: bool) -> _MaskParty:
    if patient:
        raise InputError(f"{path} has no patients; give folders, with images/PATIENT/image.png")
    archive, masks = ImageArchive(path, "train"), []

    def error(row: int, complaint: str) -> InputError:
        return InputError(f"{path}: {archive.label_name}[{row}] {complaint}")

    for row, given in enumerate(masks_in(archive) if is_site else ()):
        try:
            check_mask_size(mask := StoredMask.of(given), archive.shape[2:])
        except ImageError as problem:
            raise error(row, str(problem)) from None
        masks.append(SeenMask.of(mask, str(path), partial(error, row)))
    images = image_sets.look_at_archive(path, labelled=False)
    sides = [max(archive.shape[2:])] * len(masks)
    return _MaskParty(images, archive.shape[0], masks, sides, archive.has_labels)


def _test_part(target: ImageSet) -> Path | None:
    """Return the target's path if it has a test part in which every image has a mask."""
    if target.has_test_set and target.path.is_dir():
        return target.path if all(MaskFolder(target.path, "test", "optional").masks) else None
    return target.path if target.has_test_set else None


def _thickness(masks: Sequence[SeenMask], values: Sequence[MaskValue]) -> float:
    """Return twice a class's area over its outline, where an image's side is 1."""
    area = sum(mask.areas.get(value, 0) for mask in masks for value in values)
    outline = sum(mask.outlines.get(value, 0) for mask in masks for value in values)
    return min(1.0, 2 * area / outline) if outline else 1.0


def _choose_sizes(survey: Survey, side: float, thicknesses: Sequence[float]) -> None:
    """Choose the least size that keeps the thinnest class, and a crop that shows the thickest."""
    enough = (size for size in _SIZES if size * min(thicknesses) >= _THICK_ENOUGH)
    own = max(_LEAST_SIZE, GRAIN * math.ceil(side / GRAIN))
    size = survey.image_size = min(own, next(enough, _SIZES[-1]))
    wanted = _CROP_TO_THICKNESS * size * max(thicknesses)
    crop = next((each for each in _CROPS if each >= wanted), _CROPS[-1])
    survey.crop = crop if size > max(crop, _SIZES[0]) else None
    survey.remarks.append(
        f"at {size} pixels the thinnest class is about {size * min(thicknesses):.1f} pixels thick, "
        + (
            f"and sites train on crops of {crop}"
            if survey.crop
            else "and sites train on whole images"
        )
    )
