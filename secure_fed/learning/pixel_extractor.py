"""The extractor of a task with masks, behind which pixels are the rows that a head classifies.

The features of all pixels would be many times larger than the images. So a sample of each image's
pixels stands for it wherever a method compares models or sums features.
"""

import math
import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from secure_fed.data.rows import Rows, pieces_of
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.heads import confident_labels, logits
from secure_fed.learning.patches import crop_side
from secure_fed.plan.terms import Recipe

_SAMPLE_SIDE = 32  # a sample is a lattice of at most so many pixels a side
_PIXELS_IN_A_PASS = 2**16  # the activations of more would not fit in a processor's cache
_IMAGES_AT_A_TIME = 64


class PixelExtractor(Extractor):
    """An `Extractor` whose features have further axes, for the pixels, before their last.

    In training they are (images, height, width, features). `features`, `labels_of` and
    `probabilities` are of each image's sample of pixels, as (images, pixels, ...).
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._side = crop_side(recipe)
        self._step = math.ceil(self._side / _SAMPLE_SIDE)

    def _run(self, module: nn.Module, x: Tensor, *, may_mix: bool = True) -> Tensor:
        found = super()._run(module, x, may_mix=may_mix)
        return found.permute(0, 2, 3, 1) if module is self.module else found

    def features(self, x: Tensor) -> Tensor:
        """Return the features of each image's sample of pixels, in evaluation mode."""
        step, pixels = self._step, math.ceil(self._side / self._step) ** 2
        shape = pixels, self.width
        return self._of_images(self._windows(x, x), lambda f: f[:, ::step, ::step], shape)

    def labels_of(self, rows: Rows) -> Tensor:
        """Return the classes of the pixels that `features` samples."""
        return self._windows(rows.x, rows.y)[:, :: self._step, :: self._step].flatten(1)

    def classify(self, features: Tensor, head: Tensor) -> Tensor:
        """Return the pixels' probabilities, image by image so that none affects another."""
        head = head.detach().float().cpu()
        found = features.new_empty(*features.shape[:2], len(head))
        for row, own in enumerate(features):
            found[row] = logits(own.clone(), head).softmax(-1)
        return found

    def predictions(self, x: Tensor, head: Tensor) -> Tensor:
        """Return each image's predicted mask, flattened."""
        return self._masks(x, head, self.task.predictions).flatten(1)

    def confident_masks(self, x: Tensor, head: Tensor, confidence: float) -> Tensor:
        """Return each image's predicted mask, in which the unsure pixels have no label."""
        return self._masks(x, head, lambda z: confident_labels(z.softmax(-1), confidence))

    def _masks(self, x: Tensor, head: Tensor, call: Callable[[Tensor], Tensor]) -> Tensor:
        head, shape = self.frozen(head), self.task.label_shape
        masks = (
            self._of_images(piece, lambda f: call(logits(f, head)), shape).nan_to_num()
            for piece in pieces_of(x, _IMAGES_AT_A_TIME)
        )
        return torch.cat([mask.to(torch.int8) for mask in masks])

    @torch.no_grad()
    def _of_images(
        self, x: Tensor, reduce: Callable[[Tensor], Tensor], shape: tuple[int, ...]
    ) -> Tensor:
        """Return `reduce` of the images' features in evaluation mode, with `shape` for each."""

        def run(images: Tensor) -> Tensor:
            parts = torch.split(images, max(1, _PIXELS_IN_A_PASS // images[0, 0].numel()))
            return torch.cat([reduce(self(part)).flatten(1).float() for part in parts])

        self.module.eval()
        try:
            pieces = list(self._in_pieces(x, self.module, run, math.prod(shape)))
        finally:
            self.module.train()
        return torch.cat(pieces).view(len(x), *shape)

    def _windows(self, x: Tensor, values: Tensor) -> Tensor:
        """Cut from each image's `values` a crop whose place follows from that image alone."""
        side, room = self._side, x.shape[-1] - self._side + 1
        if room == 1:
            return values
        found = values.new_empty(*values.shape[:-2], side, side)
        for row, image in enumerate(x):
            top, left = divmod(zlib.crc32(image.cpu().contiguous().numpy().data) % room**2, room)
            found[row] = values[row, ..., top : top + side, left : left + side]
        return found


def extractor_for(recipe: Recipe) -> Extractor:
    """Return a new working copy of the study's network, for use without DP."""
    return PixelExtractor(recipe) if recipe.task.has_masks else Extractor(recipe)
