"""Bring images and masks to the study's size. It is the only part of reading that needs torch."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torchvision.transforms.v2 import functional as vision

from secure_fed.arrays import as_tensor
from secure_fed.study.keys.data_keys import Data

_LARGE = 2**24  # pixels; as floats, such an image is taken in parts


def conform(pixels: NDArray[Any], data: Data) -> NDArray[np.uint8]:
    """Convert (N, C, H, W) images from 0 to 255 into uint8 of the study's size and channels."""
    images = as_tensor(pixels)
    is_large = images[0, 0].numel() > _LARGE
    if images.shape[1] > data.channels:
        strips = images.chunk(16 if is_large else 1, 2)
        images = torch.cat([vision.rgb_to_grayscale(strip) for strip in strips], 2)
    # Resized as floats: the kernels for uint8 round differently from one processor to the next.
    size, parts = [data.image_size] * 2, images.chunk(3 if is_large else 1, 1)
    resized = torch.cat([vision.resize(part.float(), size, antialias=True) for part in parts], 1)
    levels = resized.round().clamp(0, 255).byte()
    return levels.expand(-1, data.channels, -1, -1).contiguous().numpy()


def resized_mask(mask: NDArray[np.int8], side: int) -> NDArray[np.int8]:
    """Resize a mask to a square, in which each pixel takes the class that covers most of it."""
    if mask.shape == (side, side):
        return mask
    classes = np.unique(mask)
    planes = (as_tensor(mask == each)[None, None].float() for each in classes)
    shares = [
        F.interpolate(plane, (side, side), mode="bilinear", antialias=True) for plane in planes
    ]
    return classes.take(torch.cat(shares).max(0).indices[0].numpy())
