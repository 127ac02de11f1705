"""The frozen forms of DINOv2 and of BERT, on fused layers."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secure_fed.learning.dinov2 import Dinov2
from secure_fed.learning.fused.layers import FusedLinear

_TOKENS_IN_A_PASS = 1024  # for each thread; the activations of more would not fit in its cache
_LENGTH_STEP = 16  # oneDNN generates code for each shape, so texts are padded to few lengths


def _attention(qkv: Tensor, heads: int, queries: int | None, mask: Tensor | None = None) -> Tensor:
    """Attend from the first `queries` tokens, given (rows, tokens, queries + keys + values)."""
    q, k, v = torch.unflatten(qkv, 2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    found = F.scaled_dot_product_attention(q[:, :, :queries], k, v, mask)
    return found.transpose(1, 2).flatten(2)


def _converted(norm: nn.Module, dtype: torch.dtype) -> nn.Module:
    return copy.deepcopy(norm).to(dtype)


class _VisionBlock(nn.Module):
    """One of timm's blocks, with each layer scale folded into the dense layer before it."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        super().__init__()

        def scaled(layer: nn.Linear, scale: Tensor) -> FusedLinear:
            return FusedLinear(scale[:, None] * layer.weight, scale * layer.bias, dtype)

        attention, mlp, self._heads = block.attn, block.mlp, block.attn.num_heads
        self.norm1, self.norm2 = _converted(block.norm1, dtype), _converted(block.norm2, dtype)
        self.qkv = FusedLinear(attention.qkv.weight, attention.qkv.bias, dtype)
        self.mix = scaled(attention.proj, block.ls1.gamma)
        self.widen = FusedLinear(mlp.fc1.weight, mlp.fc1.bias, dtype)
        self.narrow = scaled(mlp.fc2, block.ls2.gamma)

    def forward(self, h: Tensor, wanted: int | None = None) -> Tensor:
        """Return the next states of the first `wanted` tokens, or of all."""
        attended = _attention(self.qkv(self.norm1(h)), self._heads, wanted)
        h = self.mix(attended, plus=h[:, :wanted].contiguous())
        found: Tensor = self.narrow(self.widen(self.norm2(h), gelu=True), plus=h)
        return found


class FusedDinov2(nn.Module):
    """Computes what a `Dinov2` does. Its last block updates the class token alone."""

    def __init__(self, original: Dinov2, dtype: torch.dtype) -> None:
        super().__init__()
        net: Any = original.transformer
        patches, scaling, self._dtype = net.patch_embed.proj, original.standardise, dtype
        self._side = patches.kernel_size[0]
        # Patches do not overlap and are not padded, so their convolution is a dense layer, and
        # the scaling of the pixels folds into it.
        weight = (patches.weight * scaling.scale).permute(0, 2, 3, 1).flatten(1)
        bias = patches.bias + (patches.weight * scaling.shift).sum((1, 2, 3))
        self.embed = FusedLinear(weight, bias, dtype)
        self._class_token = (net.cls_token + net.pos_embed[:, :1]).to(dtype)
        self._positions = net.pos_embed[:, 1:].to(dtype)
        self.blocks = nn.ModuleList(_VisionBlock(block, dtype) for block in net.blocks)
        self.norm = net.norm

    def forward(self, x: Tensor) -> Tensor:
        size = max(1, torch.get_num_threads() * _TOKENS_IN_A_PASS // (1 + self._positions.shape[1]))
        passes = x.tensor_split(-(-len(x) // size))
        features: Tensor = self.norm(torch.cat([*map(self._class_tokens, passes)]).float())
        return features

    def _class_tokens(self, x: Tensor) -> Tensor:
        side = self._side
        pixels = x.to(self._dtype).expand(-1, 3, -1, -1).unfold(2, side, side).unfold(3, side, side)
        h = self.embed(pixels.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2))
        h = torch.cat([self._class_token.expand(len(h), -1, -1), h.add_(self._positions)], 1)
        *blocks, last = self.blocks
        for block in blocks:
            h = block(h)
        found: Tensor = last(h, wanted=1)
        return found[:, 0]


class _TextBlock(nn.Module):
    """One layer of transformers' BERT, with query, key and value in one dense layer."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        attention, after = layer.attention.self, layer.attention.output
        three = attention.query, attention.key, attention.value
        self._heads = attention.num_attention_heads
        weights, biases = [each.weight for each in three], [each.bias for each in three]
        self.qkv = FusedLinear(torch.cat(weights), torch.cat(biases), dtype)
        self.mix, self.widen, self.narrow = (
            FusedLinear(part.dense.weight, part.dense.bias, dtype)
            for part in (after, layer.intermediate, layer.output)
        )
        self.norm1 = _converted(after.LayerNorm, dtype)
        self.norm2 = _converted(layer.output.LayerNorm, dtype)

    def forward(self, h: Tensor, mask: Tensor) -> Tensor:
        h = self.norm1(self.mix(_attention(self.qkv(h), self._heads, None, mask), plus=h))
        found: Tensor = self.norm2(self.narrow(self.widen(h, gelu=True), plus=h))
        return found


class FusedBert(nn.Module):
    """Computes the last hidden states of transformers' BERT, or of a RoBERTa."""

    def __init__(self, network: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.embeddings, self._dtype = network.config, network.embeddings, dtype
        self.blocks = nn.ModuleList(_TextBlock(layer, dtype) for layer in network.encoder.layer)

    @staticmethod
    def can_replace(network: Any) -> bool:
        """Return whether a text encoder's layers are the ones that this class computes."""
        kinds, config = ("bert", "camembert", "roberta", "xlm-roberta"), network.config
        return config.model_type in kinds and config.hidden_act == "gelu"

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor]:
        length = input_ids.shape[1]
        padding = -length % _LENGTH_STEP
        h = F.pad(self.embeddings(input_ids=input_ids).to(self._dtype), (0, 0, 0, padding))
        mask = F.pad(attention_mask, (0, padding)).to(self._dtype).log()[:, None, None]  # 0 or -inf
        for block in self.blocks:
            h = block(h, mask)
        return (h[:, :length],)
