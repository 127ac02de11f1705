"""A site's extractor under DP: a row's features and probabilities depend on no other row."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Generator, Tensor, nn

from secure_fed.data.rows import Rows, as_input
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.pixel_extractor import PixelExtractor
from secure_fed.plan.terms import Recipe
from secure_fed.privacy.fixed_batches import FixedBatches, batch_size_for

_ROWS_AT_A_TIME = 2048
_TEXTS_AT_A_TIME = 64  # they are slow, and progress is shown after each piece


class PrivateExtractor(Extractor):
    """An extractor that gives NaN for a row on which it fails. Releases count that as zero."""

    keeps_rows_apart = True

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._most = recipe.physical_batch_size
        self._is_custom, self._is_text = bool(recipe.model.extractor), bool(recipe.model.encoder)

    def _in_pieces(
        self, x: Tensor, module: nn.Module, run: Callable[[Tensor], Tensor], width: int = 0
    ) -> Iterator[Tensor]:
        is_users = self._is_custom and (self.trains_users_module or module is self.front)
        users_code = [module] if is_users else []
        # Texts in one pass are padded to the longest, which would change the others' rounding.
        most = 1 if self.has_adapters or (self._is_text and module is self.front) else self._most
        batches = FixedBatches(batch_size_for(x.shape[1:], self.device, most), users_code)
        width = width or self.width
        return _apart(batches, lambda rows: run(as_input(rows.to(self.device))), x, width)

    def classify(self, features: Tensor, head: Tensor) -> Tensor:
        classify, batches = super().classify, FixedBatches(self._most)
        like = classify(features.new_zeros(1, features.shape[1]), head)  # it reads no row
        pieces = _apart(batches, lambda f: classify(f, head), features, like.shape[1], like.dtype)
        return torch.cat(list(pieces))


class PrivatePixelExtractor(PixelExtractor, PrivateExtractor):
    """The extractor of a task with masks under DP, in which the image is the row."""


def _apart(
    batches: FixedBatches,
    run: Callable[[Tensor], Tensor],
    x: Tensor,
    width: int,
    dtype: torch.dtype = torch.float32,
) -> Iterator[Tensor]:
    """Yield `run` of the rows a piece at a time, with no row's result depending on another."""

    def compute(batch: Rows, wanted: Tensor, generator: Generator) -> Tensor:
        return run(batch.x).cpu()[wanted].view(len(wanted), width)

    rows = Rows(x, torch.zeros(len(x)))
    for piece in torch.split(
        torch.arange(len(x)), _TEXTS_AT_A_TIME if x.dtype == torch.int32 else _ROWS_AT_A_TIME
    ):
        found = torch.full((len(piece), width), math.nan, dtype=dtype)
        for indices, values in batches.run(compute, rows, piece):
            found[indices - piece[0]] = values
        yield found
