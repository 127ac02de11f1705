"""`model.colour = "muted"`: features that depend less on an image's stain.

A fixed network sees each image twice: as it is, and in grey at a standard brightness and contrast.
The features are the mean of both. So shape and texture count twice, and colour still counts. Each
image is scaled by its own pixels alone, so no row affects another under DP.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CONTRAST = 0.45  # the grey view's deviation, where pixels run from -1 to 1: about a photograph's
_FLAT = 0.02  # added to an image's deviation, so that a blank image's noise is not blown up


class ColourAndGrey(nn.Module):
    """Maps N images to 2N, with each image's two views side by side."""

    def forward(self, x: Tensor) -> Tensor:
        grey = x.mean(1, keepdim=True)
        deviation, mean = torch.std_mean(grey, dim=(2, 3), keepdim=True)
        grey = (_CONTRAST * (grey - mean) / (deviation + _FLAT)).clamp(-1, 1)
        return torch.stack([x, grey.expand_as(x)], dim=1).flatten(0, 1)


class MeanOfViews(nn.Module):
    """Maps the features of `ColourAndGrey` back to one row for each image."""

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features.float()).view(-1, 2, features.shape[1]).mean(1)
