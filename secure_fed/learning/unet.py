"""A small U-Net (Ronneberger et al., 2015), which gives features for each pixel of an image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secure_fed.plan.unet import LEVELS

_FLAT = 0.01  # added to the local contrast, so that the noise of a blank region is not blown up


class UNet(nn.ModuleDict):
    """Runs the layers of `plan/unet.py`. It maps (N, C, H, W) to (N, features, H, W).

    It sees each channel twice: as it is, and as its local contrast, which a change of camera or of
    lighting hardly moves. The way up adds each level's features to the enlarged ones from below,
    which is cheaper than joining them.
    """

    def forward(self, x: Tensor) -> Tensor:
        detail = x - _local_mean(x, 4)
        h = torch.cat([x, detail / (_local_mean(detail.abs(), 8) + _FLAT)], 1)
        skipped = [self._block("down0", h)]
        for level in range(1, LEVELS):
            h = self._block(f"down{level}", F.max_pool2d(skipped[-1], 2))
            skipped.append(self._block(f"across{level}", h))
        h = skipped.pop()
        for level in reversed(range(LEVELS - 1)):
            below = F.interpolate(self[f"narrow{level}"](h), scale_factor=2)
            h = self._block(f"up{level}", skipped.pop() + below)
        return h

    def _block(self, name: str, h: Tensor) -> Tensor:
        return F.relu(self[f"{name}_norm"](self[name](h)))


def _local_mean(x: Tensor, step: int) -> Tensor:
    """Return the mean over about three steps around each pixel, computed on a coarse grid."""
    coarse = F.avg_pool2d(F.avg_pool2d(x, step), 3, 1, 1, count_include_pad=False)
    return F.interpolate(coarse, scale_factor=step, mode="bilinear")
