"""Segmentation: each pixel of an image has one of `data.classes`. The first is the background."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from secure_fed.errors import InputError
from secure_fed.scores import overlap
from secure_fed.tasks.base import UNLABELLED, Task, quoted
from secure_fed.tasks.deferred import torch
from secure_fed.tasks.head import Head, PixelHead, constant_head
from secure_fed.tasks.score_table import ScoreTable

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from secure_fed.data.labels import LabelCells
    from secure_fed.plan.terms import Terms
    from secure_fed.scores.sample import ScoreSheet
    from secure_fed.study.keys.data_keys import Data

MAX_MASK_CLASSES = 100  # a pixel's class is an int8

_BACKGROUND_LEAD = 2.0  # in the first head's logits, since most pixels are background
_SPARE_ROWS, _IMAGES_OF_A_PATIENT = 4, 256  # the room in one site's totals, for each declared row


class Segmentation(Task):
    """Predict a mask. A label is an int8 for each pixel: its class's number, or `UNLABELLED`.

    A row is an image. The head's outputs have the classes on their last axis, and `p` is a mask.
    """

    name = "segmentation"
    needed_keys, optional_keys = ("classes",), ("label", "mask_values", "mask_ignored")
    headline = ("dice", "iou")
    has_masks = True
    predicts_probabilities = table_has_counts = False
    unscorable = "neither the masks nor the predictions show anything but the background"
    rows_are = "images"
    telling_rows_are = ", not counting images that show only the background"

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self.outputs, self.output_names = len(data.classes), data.classes
        self.label_shape, self.label_form = (data.image_size, data.image_size), "a mask"
        self.outcome = f"the class of each pixel of an image, one of {quoted(data.classes)}"

    def conflicts(self) -> Iterator[str]:
        data = self.data
        if data.kind != "images":
            yield f"data.task is {self.name}, which is for images; set data.kind to images"
        if self.outputs > MAX_MASK_CLASSES:
            yield f"data.classes has {self.outputs} items; give a mask at most {MAX_MASK_CLASSES}"
        lists = data.mask_values or [[number] for number in range(self.outputs)]
        if len(lists) != self.outputs:
            yield (
                f"data.mask_values has {len(lists)} lists, and data.classes has {self.outputs} "
                "items; give each class one list of the values that mark it in a mask"
            )
        counts = Counter(value for own in (*lists, data.mask_ignored or ()) for value in set(own))
        for value in (value for value, count in counts.items() if count > 1):
            yield (
                f"the mask value {value} has two meanings; list it once in data.mask_values or "
                "data.mask_ignored"
            )

    def no_labels(self, rows: int) -> NDArray[Any]:
        return np.full((rows, *self.label_shape), UNLABELLED, np.int8)

    def read_labels(self, cells: LabelCells) -> NDArray[Any]:
        raise InputError("a table cannot hold masks; give a folder that has images/ and masks/")

    def label_warnings(self, y: NDArray[Any]) -> Iterator[str]:
        if y.max() < 1:
            yield "every mask shows only the background; check data.mask_values"

    def check_learnable(self, labels: Sequence[NDArray[Any]]) -> None:
        if all(y.max() < 1 for y in labels):
            raise InputError(
                "every site's masks show only the background; check data.mask_values, or raise "
                "data.image_size if the structures are tiny"
            )

    def made_up_labels(self, rows: int) -> Tensor:
        side = torch.arange(self.data.image_size)
        stripes = (side // 4 % self.outputs).to(torch.int8)
        return stripes.repeat(rows, len(side), 1)

    @property
    def head(self) -> Head:
        return PixelHead(self.outputs)

    def first_head(self, random: Tensor) -> Tensor:
        return random + constant_head(random, _BACKGROUND_LEAD * torch.eye(self.outputs)[0])

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return each image's cross-entropy plus its soft Dice loss, over its labelled pixels.

        The Dice loss leaves out the background, so a small structure weighs as much as a large one.
        """
        log_p = outputs.flatten(1, -2).mT.contiguous().log_softmax(1)  # images, classes, pixels
        y = y.flatten(1)[:, None]
        known = y != UNLABELLED
        wanted = (y == torch.arange(self.outputs, device=y.device)[:, None]).to(log_p)
        entropy = -(log_p * wanted).sum((1, 2)) / known.sum((1, 2)).clamp(min=1)
        p, wanted = log_p[:, 1:].exp() * known, wanted[:, 1:]
        dice = (2 * (p * wanted).sum(2) + 1) / (p.sum(2) + wanted.sum(2) + 1)
        return (entropy + 1 - dice.mean(1)).mean()

    def link(self, outputs: Tensor) -> Tensor:
        """Return the logits as (images, classes, height, width)."""
        return outputs.permute(0, 3, 1, 2)

    def predictions(self, outputs: Tensor) -> Tensor:
        """Return the number of each pixel's likeliest class."""
        return outputs.argmax(-1).to(torch.int8)

    def score_rows(
        self, sheet: ScoreSheet, p: NDArray[Any], y: NDArray[Any], threshold: float
    ) -> None:
        overlap.add_images(sheet, overlap.pixel_counts(p, y, self.outputs), self.data.classes)

    def score_table(self, terms: Terms) -> ScoreTable:
        """Return a table for the totals of `overlap.entries`. Under DP it lacks the last one."""
        meaning = "the number of held-out images, and their total Dice and IoU"
        if terms.private:
            return ScoreTable("overlaps", meaning, (1, 3), math.sqrt(1.5))
        bound = _SPARE_ROWS * max(site.rows for site in terms.sites.values())
        bound *= _IMAGES_OF_A_PATIENT if self.data.patient else 1
        return ScoreTable("overlaps", meaning, (1, 4), bound=float(bound), is_over_all_rows=True)

    def table_entries(
        self, table: ScoreTable, p: NDArray[Any], y: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        values = overlap.entries(overlap.pixel_counts(p, y, self.outputs))
        return np.ones((len(y), 1), bool), values[:, : table.shape[1]]

    def telling_rows(self, y: NDArray[Any]) -> NDArray[Any]:
        """Leave out the images that show nothing, since they may add nothing to the totals."""
        return np.asarray(y.max((1, 2)) > 0)

    def score_totals(self, sheet: ScoreSheet, table: ScoreTable, threshold: float) -> float:
        totals = sheet.sample.totals[0]
        overlap.add_means(sheet, totals)
        return float(totals[0] if sheet.sample.noise else totals[-1])
