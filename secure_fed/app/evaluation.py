"""`secure-fed evaluate` scores a finished model on labelled rows from elsewhere."""

import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from secure_fed.app.predict import check_threshold, predicted
from secure_fed.coordinator.metrics import METRICS_FILE
from secure_fed.data.counting import rows_in
from secure_fed.data.read import stream
from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.rows import ArrayRows, Rows
from secure_fed.errors import InputError
from secure_fed.learning.loading import open_model
from secure_fed.learning.predictor import Predictor
from secure_fed.learning.scores import score_rows
from secure_fed.meter import meter
from secure_fed.plan.model_file import model_file
from secure_fed.plan.scores import Scores
from secure_fed.reports import scores
from secure_fed.reports.overlays import overlays_from
from secure_fed.reports.page import REPORT_FILE, write_page
from secure_fed.reports.windows import windows_from
from secure_fed.storage import sha256_of, write_json
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.spelling import listing
from secure_fed.tasks import task_of

FORMAT = 1


def evaluate(
    run: str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str],
    *,
    threshold: float | None = None,
    encoding: str = "utf-8",
    plugins: Collection[str] = (),
) -> dict[str, Any]:
    """Score a run's model on a labelled data file, with 95% intervals.

    Rows with no label are left out, and counted.

    Args:
        run: A run's folder, or its model file.
        data: A table, an `.npz` file or a folder of images, of the kind that the model takes.
            It may also be a DataFrame, or `(X, y)`.
        out: A new or empty folder, which gets `metrics.json` and `report.html`.
        threshold: The least risk that is called positive, for sensitivity and specificity. It
            is 0.5 by default, and applies only to two classes or to multilabel models.
        encoding: The encoding of a text file.
        plugins: The installed entry points that the model may load.

    Returns:
        The contents of the `metrics.json` that it writes.

    Raises:
        InputError: `out` is not empty, the model cannot be loaded, the data does not fit the
            model or has no labels, or `threshold` does not apply.
    """
    out = Path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists; give --out a new or empty folder")
    model = open_model(run, plugins=plugins)
    path, expected = model._opened(data, with_labels=True)
    expected = expected.model_copy(update={"encoding": encoding})
    check_threshold(expected, threshold)
    has_masks = task_of(expected).has_masks
    if has_masks and path.is_dir() and not expected.reader:
        from secure_fed.app.masks import score_folder  # it imports torch

        found, tally = score_folder(model, path, expected)
        unlabelled = tally.rows - found.rows
    else:
        found, tally, unlabelled = _score(model, path, expected, threshold)
    metrics = {
        "format": FORMAT,
        "task": expected.task,
        "data": path.name,
        "scored_on": "evaluation set",
        "classes": expected.classes,
        **found.as_metrics(),
        "unlabelled_rows": unlabelled,
        "warnings": [*tally.misfits(scaled=expected.scaled), *model._cautions(tally)],
        "model_sha256": sha256_of(model_file(run)),
    }
    shown = scores.shown(found, expected.model_dump(exclude_none=True))
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / METRICS_FILE, metrics)
    overlays = overlays_from(model, path, expected) if has_masks else None
    windows = windows_from(model, path, expected)
    page = {"metrics": metrics, "scores": shown, "overlays": overlays, "windows": windows}
    write_page(
        "evaluation.html", out / REPORT_FILE, 0o600 if overlays or windows else 0o666, **page
    )
    return metrics


def _score(
    model: Predictor, path: Path, expected: Data, threshold: float | None
) -> tuple[Scores, ReadCounts, int]:
    """Return the labelled rows' scores, how all rows were read, and how many have no label."""

    def pieces() -> Iterator[ArrayRows]:
        with meter("Predicting", "rows", lambda: rows_in(path, expected)) as advance:
            for rows in stream(path, expected, "optional", "test"):
                yield replace(rows, x=np.concatenate(list(predicted(model, rows, advance))))

    everyone = Rows.join(pieces())
    if not len(rows := everyone.labelled()):
        where = (
            f"the column {listing(expected.label_columns)}" if expected.label_columns else "some"
        )
        raise InputError(f"{path} has no labels to score the model by; add {where}")
    found = score_rows(expected, rows.x, rows.y, rows.patients, threshold)
    return found, everyone.tally or ReadCounts(), len(everyone) - len(rows)
