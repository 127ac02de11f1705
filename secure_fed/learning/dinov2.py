"""DINOv2-small (Oquab et al., 2023) as a frozen front: timm's network, with Meta's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from secure_fed.errors import InputError
from secure_fed.learning.resnets import imagenet_scaling
from secure_fed.study.keys.backbones import PATCH

# The hub's file has the names of the transformers library. timm's name -> the file's
_OUTSIDE_BLOCKS = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj.weight": "embeddings.patch_embeddings.projection.weight",
    "patch_embed.proj.bias": "embeddings.patch_embeddings.projection.bias",
    "norm.weight": "layernorm.weight",
    "norm.bias": "layernorm.bias",
}
_INSIDE_BLOCKS = {
    "blocks.": "encoder.layer.",
    "attn.proj": "attention.output.dense",
    "attn.qkv": "attention.attention.{}",
    "ls1.gamma": "layer_scale1.lambda1",
    "ls2.gamma": "layer_scale2.lambda1",
}


class Dinov2(nn.Module):
    """Maps images in [-1, 1], grey or colour, to their class token.

    With no `weights` it is good for its names and shapes alone, until a model file is loaded.
    """

    def __init__(self, image_size: int, weights: Mapping[str, Tensor] | None) -> None:
        import timm  # slow, and only this network needs it

        super().__init__()
        self.standardise = imagenet_scaling()
        self.transformer = timm.create_model(
            "vit_small_patch14_dinov2", img_size=image_size, weight_init="skip"
        )
        if weights is not None:
            _load(self.transformer, weights, image_size // PATCH)

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.transformer(self.standardise(x))
        return features


def _load(net: nn.Module, weights: Mapping[str, Tensor], patches: int) -> None:
    from timm.layers.pos_embed import resample_abs_pos_embed

    for name, value in net.state_dict().items():
        sources = _names_in_file(name)
        try:
            found = torch.cat([weights[source] for source in sources])
            if name == "pos_embed":
                found = resample_abs_pos_embed(found, [patches, patches], antialias=False)
            fits = found.shape == value.shape
        except (KeyError, RuntimeError, IndexError):
            fits = False
        if not fits:
            raise InputError(
                f"the weights do not fit dinov2-small, first at {sources[0]!r}; set model.weights "
                "to the model.safetensors of facebook/dinov2-small, or correct model.name"
            )
        value.copy_(found)


def _names_in_file(name: str) -> list[str]:
    """Return a timm tensor's names in the hub's file, which splits query, key and value."""
    if name in _OUTSIDE_BLOCKS:
        return [_OUTSIDE_BLOCKS[name]]
    for ours, theirs in _INSIDE_BLOCKS.items():
        name = name.replace(ours, theirs)
    return [name.format(part) for part in ("query", "key", "value")] if "{}" in name else [name]
