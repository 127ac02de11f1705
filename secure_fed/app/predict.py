"""`secure-fed predict` writes a model's predictions for a data file as CSV."""

import csv
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from secure_fed.data.counting import rows_in
from secure_fed.data.read import stream
from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.rows import ArrayRows, pieces_of
from secure_fed.errors import InputError
from secure_fed.learning.loading import open_model
from secure_fed.learning.predictor import ROWS_AT_A_TIME, Predictor
from secure_fed.meter import Advance, meter
from secure_fed.reports.spreadsheets import csv_safe
from secure_fed.storage import refuse_to_replace, replacing
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks import task_of

log = logging.getLogger("secure_fed")


def check_threshold(data: Data, threshold: float | None) -> None:
    """Raise `InputError` unless the threshold is None, or is a probability this task can use."""
    if threshold is None:
        return
    if not 0 < threshold < 1:
        raise InputError(f"--threshold is {threshold}; give a probability between 0 and 1")
    if not (task := task_of(data)).has_threshold:
        raise InputError(
            f"--threshold is for two classes or multilabel, and this model is for {task.title}; "
            "leave it out"
        )


def predicted(
    model: Predictor, rows: ArrayRows, advance: Advance = lambda _: None
) -> Iterator[NDArray[Any]]:
    """Yield the model's predictions for the rows, in order and in small batches."""
    for x in pieces_of(rows.x, ROWS_AT_A_TIME):
        yield model._predict(x)
        advance(len(x))


def write_predictions(
    run: Path,
    data: Path,
    out: Path,
    *,
    force: bool,
    encoding: str = "utf-8",
    plugins: Collection[str] = (),
    threshold: float | None = None,
) -> int:
    """Write a prediction for each row of `data`, and return the number of rows.

    The column `id` holds the input's own identifier or, if it has none, the row's position. A model
    of masks writes a folder of PNG files instead.
    """
    model, count, tally = open_model(run, plugins=plugins), 0, ReadCounts()
    expected = model._data_for_files().model_copy(update={"encoding": encoding})
    check_threshold(expected, threshold)
    task = task_of(expected)
    if task.has_masks:
        from secure_fed.app.masks import write_masks  # it imports torch

        return write_masks(model, data, expected, out, force=force)
    refuse_to_replace(out, force=force)
    with (
        replacing(out) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        meter("Predicting", "rows", lambda: rows_in(data, expected)) as advance,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["id", *task.columns])
        for rows in stream(data, expected, "ignored", "test"):
            names, tally = iter(rows.names), tally + (rows.tally or ReadCounts())
            for p in predicted(model, rows, advance):
                for calls, row in zip(task.calls(p, threshold), p.tolist(), strict=True):
                    name = csv_safe(next(names, str(count)).strip())
                    writer.writerow([name, *map(csv_safe, calls), *(f"{v:.8g}" for v in row)])
                    count += 1
    for caution in model._cautions(tally):
        log.warning("%s: %s", data, caution)
    return count
