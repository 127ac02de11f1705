"""A model of text as `export` writes it: it takes tokens, so tokenising stays outside."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from secure_fed.data.encoder_files import pinned_file
from secure_fed.data.tokens import PADDING, Tokeniser
from secure_fed.learning.model import Model
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.encoders import TOKENIZER

_EXAMPLE = ("one", "one two three")  # of unequal length, so that the mask is traced
_FEWEST_TOKENS = 2  # torch would fix an axis of 1


class TokenModel(nn.Module):
    """Maps `input_ids` and `attention_mask`, as a tokenizer pads them, to the model's outputs."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        outputs: Tensor = self.model(input_ids.masked_fill(attention_mask == 0, PADDING))
        return outputs


def tokenised(data: Data, texts: Sequence[str] = _EXAMPLE) -> tuple[Tensor, Tensor]:
    """Return `input_ids` and `attention_mask` for these texts, padded to the longest."""
    x, _ = Tokeniser(data).rows(texts)
    x = x[:, : int((x > PADDING).sum(1).max())].long()
    return x.clamp(min=0), (x > PADDING).long()


def token_axes(data: Data) -> dict[int, Any]:
    """Return the axes of a batch of tokens for `torch.export`. Both may have any length."""
    tokens = torch.export.Dim("tokens", min=_FEWEST_TOKENS, max=data.max_tokens)
    return {0: torch.export.Dim("rows"), 1: tokens}


def text_notes(data: Data) -> dict[str, Any]:
    """Return what a user must know, beside the tokenizer, to tokenise as the sites did."""
    return {"prefix": data.encoder.keys.prefix, "max_tokens": data.max_tokens} if data.text else {}


def text_files(data: Data) -> dict[str, str]:
    """Return the tokenizer's file by its name, if the model is of text."""
    return {TOKENIZER: pinned_file(data.encoder, TOKENIZER).decode()} if data.text else {}
