"""`secure-fed predict`: a model's predictions for a data file, as CSV."""

import csv
from collections.abc import Collection
from pathlib import Path

import torch

from secure_fed.data import cells
from secure_fed.data.read import stream
from secure_fed.data.rows import pieces_of
from secure_fed.learning.model import load_model
from secure_fed.storage import refuse_to_replace, replacing

_ROWS_AT_A_TIME = 256


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if risky and cells.number(cell) is None else cell


@torch.no_grad()
def write_predictions(
    run: Path,
    data: Path,
    out: Path,
    *,
    force: bool,
    encoding: str = "utf-8",
    plugins: Collection[str] = (),
) -> int:
    """Returns the number of rows. `id` is the input's own or, failing that, the row's place."""
    refuse_to_replace(out, force=force)
    model, count = load_model(run, plugins=plugins), 0
    expected = model._data_for_files().model_copy(update={"encoding": encoding})
    labels = [as_text(label) for label in model.classes]
    with (
        replacing(out) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["id", "prediction", *(f"p_{label}" for label in model.classes)])
        for rows in stream(data, expected, "ignored", "test"):
            names = iter(rows.names)
            for x in pieces_of(rows.x, _ROWS_AT_A_TIME):
                p = model(x).double().softmax(1)
                for best, row in zip(p.argmax(1).tolist(), p.tolist(), strict=True):
                    name = as_text(next(names, str(count)).strip())
                    writer.writerow([name, labels[best], *(f"{value:.8g}" for value in row)])
                    count += 1
    return count
