"""Survey images: in `.npz` files, in folders, or listed in tables."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from secure_fed.app.drafting import image_sets
from secure_fed.app.drafting.choice import Choice
from secure_fed.app.drafting.events import event_last
from secure_fed.app.drafting.image_sets import ImageSet, path_columns
from secure_fed.app.drafting.outcomes import labels_in, measure
from secure_fed.app.drafting.stains import differ_in_stain
from secure_fed.app.drafting.survey import Survey, classes_of, rarest
from secure_fed.app.drafting.tables import Tables, survey_rows
from secure_fed.app.drafting.window import settle_window
from secure_fed.data import cells, headings
from secure_fed.data.image_folder import ImageFolder
from secure_fed.data.labels import given_labels
from secure_fed.data.npz_file import Archive, ImageArchive
from secure_fed.data.read import kind_of
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError, Problems
from secure_fed.study.keys.backbones import SMALL_IMAGE
from secure_fed.study.keys.data_keys import MAX_LABELS
from secure_fed.study.keys.spelling import listing, normalise
from secure_fed.tasks import TASKS

_SIZES = (16, SMALL_IMAGE)  # the small CNN needs the first, and gains little beyond the second
_MANY_FOLDERS = 8  # this many folders, none shared between sites, are patients and not classes


def survey_images(sites: Sequence[Path], target: Path | None, choice: Choice) -> Survey:
    """Find the classes, patients, image size and window of a study of images."""
    label, has_classes = next(iter(choice.labels), None), TASKS[choice.task].has_classes
    problems, found, paths = Problems(), list[ImageSet](), [*sites, *([target] if target else [])]
    tables = {path: TableFile(path, choice.encoding) for path in paths if kind_of(path) == "table"}
    column = _path_column(next(iter(tables.values())), paths) if tables else ""
    for path in paths:
        with problems.gather():
            look = image_sets.look_at_folder if path.is_dir() else image_sets.look_at_archive
            found.append(
                image_sets.look_at_table(tables[path], column)
                if path in tables
                else look(path, labelled=has_classes and path is not target)
            )
    problems.raise_any()
    at_sites, listed = found[: len(sites)], [path for path in sites if path in tables]
    if listed and len(listed) < len(sites):
        raise InputError(f"{listed[0]} lists images, and another site's does not; use one kind")
    if listed:
        if label is None and (other := _other_column(tables[sites[0]], column)):
            choice = replace(choice, labels=[other])
        lists = Tables(sites, None, choice)
        lists.others = [name for name in lists.others if normalise(name) != normalise(column)]
        survey = survey_rows(lists)[0]
        survey.id = None if survey.id == survey.patient else survey.id  # the path identifies a row
        survey.remarks.append(f"{column!r} lists images, so the study is of those alone")
        if has_classes:
            if prevalence := survey.task_keys.get("prevalence"):
                survey.rarest_share = min(prevalence, 1 - prevalence)
            survey.task_keys.clear()
    elif not has_classes:
        survey = survey_array_labels(_archives(at_sites, choice), choice)
    else:
        survey = _survey_labels(at_sites, choice.patient)
        survey.label, survey.encoding = label if tables else None, choice.encoding
    survey.image = column or None
    if target:
        _survey_target(survey, found[-1], tables.get(target))
    if has_classes and not listed:  # a table's classes are in order already
        survey.classes, remarks = event_last(survey.classes, "the label", choice)
        survey.remarks += remarks
    _survey_pixels(survey, found)
    survey.window, remarks = settle_window(at_sites, found[-1] if target else None, choice.window)
    survey.remarks += remarks
    return survey


def _path_column(file: TableFile, paths: Sequence[Path]) -> str:
    names = path_columns(file)
    if not names:
        other = next(path for path in paths if kind_of(path) == "images")
        raise InputError(f"{file.path} is a table, {other} holds images; use one kind")
    if len(names) > 1:
        raise InputError(f"{file.path} lists images in {listing(names)}; keep one such column")
    return names[0]


def _other_column(file: TableFile, column: str) -> str | None:
    """Return the only column that is neither the path nor an identifier, if there is just one."""
    names = [n for n in file.header if n not in ("", column, headings.ROW_NAME)]
    names = [name for name in names if not headings.names_identifier(name)]
    return names[0] if len(names) == 1 else None


def _survey_labels(sites: Sequence[ImageSet], patient: str | None) -> Survey:
    folders, remarks = [site.folder for site in sites if site.folder], []
    if patient is None and len(folders) == len(sites) and (patient := _patient_level(folders)):
        remarks.append(
            f"the folders at level {patient} are taken as patients, whose images are held out and "
            "protected together; if they are not, remove data.patient"
        )
    rows, labels = [], []
    for site in sites:
        rows.append(len(set(_patients(site, patient))) if patient else site.shape[0])
        labels.append(site.folder.labels(patient) if site.folder else site.labels)
        if site.folder and "" in labels[-1]:
            complaint = "is in no class's folder; give a site a folder for each class"
            raise site.folder.error(labels[-1].index(""), complaint)
    if folders and _are_own(labels):
        raise InputError(
            f"{sites[0].path} and the other sites share no folder's name, so those may be people "
            "and not classes; give each site a folder for each class"
        )
    classes = classes_of((text for own in labels for text in dict.fromkeys(own)), "the label")
    counts = sum(map(Counter, labels), Counter[str]())
    return Survey(rows, classes, patient=patient, remarks=remarks, rarest_share=rarest(counts))


def _archives(sites: Sequence[ImageSet], choice: Choice) -> list[Archive]:
    for site in (site for site in sites if site.folder):
        raise InputError(
            f"{site.path} is a folder, which has no labels for {choice.task}; give a table of "
            "the images' paths and labels, or an .npz file"
        )
    return [ImageArchive(site.path, "train") for site in sites]


def survey_array_labels(sites: Sequence[Archive], choice: Choice) -> Survey:
    """Survey `.npz` labels that are not classes. Multilabel columns are named by their index."""
    arrays = [site.label_array() for site in sites]
    survey = Survey([site.shape[0] for site in sites], [], task_keys={"task": choice.task})
    if choice.takes("classes"):
        survey.task_keys["classes"] = ["0", "1"]
    if choice.takes("labels"):
        count = min(MAX_LABELS, math.prod(arrays[0].shape[1:]))
        survey.task_keys["labels"] = list(map(str, range(count)))
    labels = [
        given_labels(y, site.shape[0], str(site.path), survey.outline, "required")
        for y, site in zip(arrays, sites, strict=True)
    ]
    measure(survey, labels)
    return survey


def _patients(site: ImageSet, level: str) -> list[str]:
    if site.folder is None:
        raise InputError(f"{site.path} has no patients; give folders, or tables of paths")
    ids = list(map(normalise, site.folder.patients(level)))
    for row in (row for row, text in enumerate(ids) if text in cells.MISSING):
        complaint = f"is in no patient's folder at level {level}; move it into one"
        raise site.folder.error(row, complaint)
    return ids


def _patient_level(folders: Sequence[ImageFolder]) -> str | None:
    """Return the folder level, `1` or `2`, whose names look like those of patients, if any."""
    if any(len(above) < 2 for folder in folders for above in folder.folders):
        return None
    levels = {level: [folder.patients(level) for folder in folders] for level in "12"}
    counts = {level: sum(len(set(own)) for own in names) for level, names in levels.items()}
    if len({name for own in levels["2"] for name in own}) < 2:  # such as CLASS/images/
        return None
    if _are_own(levels["1"]) and not _are_own(levels["2"]):
        return "1"
    level = "1" if counts["1"] > counts["2"] and _are_numbered(levels["1"]) else "2"
    is_many = counts[level] > _MANY_FOLDERS * len(folders) / 2
    return level if is_many and (_are_own(levels[level]) or _are_numbered(levels[level])) else None


def _are_numbered(names: Sequence[Sequence[str]]) -> bool:
    """Return whether all names look like `P001`. Short bare numbers are as likely to be classes."""
    pattern = re.compile(r".*\d{3}|\D+\d")
    return all(pattern.match(name) for own in names for name in set(own))


def _are_own(names: Sequence[Sequence[str]]) -> bool:
    """Return whether there are many names, and no two sites share one."""
    sites_with = Counter(name for own in names for name in set(map(normalise, set(own))))
    return len(sites_with) >= _MANY_FOLDERS and max(sites_with.values()) == 1


def _survey_target(survey: Survey, target: ImageSet, table: TableFile | None) -> None:
    labels = target.folder.labels(survey.patient) if target.folder else target.labels
    if table and survey.label and survey.label in table:
        labels = list(table.spellings([survey.label]))
    survey.target_rows = target.shape[0]
    known = set(map(normalise, survey.classes))
    survey.target_labelled = not known.isdisjoint(map(normalise, set(labels)))
    if survey.task_keys.get("task"):
        if table:
            survey.target_labelled = len(labels_in(table, survey.outline)) > 0
        else:
            survey.target_labelled = (
                not target.folder and ImageArchive(target.path, "train").has_labels
            )
    if target.has_test_set and (not target.folder or _has_classes(target.path, survey)):
        survey.evaluation = target.path


def _has_classes(path: Path, survey: Survey) -> bool:
    """Return whether every image in the folder's test part has one of the study's classes."""
    labels = ImageFolder(path, "test", labelled=True).labels(survey.patient)
    return {*map(normalise, set(labels))} <= {*map(normalise, survey.classes)}


def _survey_pixels(survey: Survey, parties: Sequence[ImageSet]) -> None:
    survey.remarks += dict.fromkeys(remark for party in parties for remark in party.remarks)
    longest = max(max(party.shape[2:]) for party in parties)
    if longest <= _SIZES[1]:
        survey.image_size = max(8 * math.ceil(longest / 8), _SIZES[0])
    else:  # the size is left to follow the model
        survey.on_network = (
            f"the images are up to {longest} pixels wide, and the default network sees them at 32; "
            "for photographs, set model.name to resnet18, which is pretrained"
        )
    survey.channels = max(party.shape[1] for party in parties)
    survey.stains_differ = longest > _SIZES[1] and survey.channels > 1 and differ_in_stain(parties)
