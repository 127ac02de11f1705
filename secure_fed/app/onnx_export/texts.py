"""The inputs of an ONNX file for text, which are those that a Hugging Face tokenizer gives."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto
from torch import Tensor

from secure_fed.app.onnx_export.inputs import Feeds, OnnxInputs
from secure_fed.app.text_export import token_axes, tokenised
from secure_fed.data.tokens import PADDING, Tokeniser
from secure_fed.learning.ordinary_texts import ORDINARY_TEXTS

_NAMES = ("input_ids", "attention_mask")


class TextInputs(OnnxInputs):
    """Takes tokens and their mask, padded to any one length."""

    def build(self) -> str:
        ids, mask = (self.declare(name, TensorProto.INT64, "tokens") for name in _NAMES)
        is_real = self.node("Cast", mask, to=TensorProto.BOOL)
        return self.node("Where", is_real, ids, self.constant(PADDING, np.int64))

    def example(self) -> Tensor:
        ids, mask = tokenised(self.data)
        return ids.masked_fill(mask == 0, PADDING)

    def free_axes(self) -> dict[int, Any]:
        return token_axes(self.data)

    def samples(self, rows: int, rng: np.random.Generator) -> Iterator[tuple[Feeds, Tensor]]:
        texts = [text[: rng.integers(1, len(text))] for text in ORDINARY_TEXTS[:rows]]
        values = (each.numpy() for each in tokenised(self.data, texts))
        expected = self.model._predict(Tokeniser(self.data).rows(texts)[0])
        yield dict(zip(_NAMES, values, strict=True)), expected
