"""Let an `Embedding` in a user's network take a row's float32 values as its indices."""

from typing import Any

import torch
from torch import Tensor, nn

from secure_fed.errors import InputError


def take_float_indices(network: nn.Module) -> None:
    """Change each of the network's embeddings in place. Its weights and their names stay."""
    for layer in network.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.register_forward_pre_hook(_as_indices)


def _as_indices(layer: nn.Embedding | nn.EmbeddingBag, inputs: tuple[Any, ...]) -> Any:
    """Round the inputs to indices, so that augmentation's noise cannot take one out of range."""
    if not inputs or not inputs[0].is_floating_point():
        return None
    x: Tensor = inputs[0]
    codes = x.round().clamp(0, layer.num_embeddings - 1)
    if not torch.compiler.is_compiling() and ((x == x.round()) & (x != codes)).any():
        raise InputError(
            f"a row has a code that the network's {layer} lacks; number the codes from 0, or "
            "enlarge the layer"
        )
    return codes.long(), *inputs[1:]
