"""Noise and sampling from AES-CTR, keyed by the operating system. No seed can reach it."""

import math
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_AT_A_TIME = 2**16


class SecureRandom:
    def __init__(self) -> None:
        self._stream = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()

    def uniform(self, count: int) -> Tensor:
        """float64 in (0, 1], on a grid of 2⁻⁵³."""
        bits = np.frombuffer(self._stream.update(bytes(8 * count)), np.uint64) >> np.uint64(11)
        return torch.from_numpy(bits.view(np.int64)).add_(1).double().mul_(2.0**-53)

    def poisson_sample(self, rows: int, rate: float) -> Tensor:
        """The indices of a sample in which each row is, by itself, with probability `rate`."""
        return (self.uniform(rows) <= rate).nonzero()[:, 0]

    def normal(self, count: int) -> Tensor:
        radius, angle = self.uniform(count + count % 2).view(2, -1)
        radius.log_().mul_(-2).sqrt_()
        angle.mul_(2 * math.pi)
        return torch.cat([radius * angle.cos(), radius * angle.sin()])[:count]

    def add_noise(self, values: Tensor, deviation: float) -> Tensor:
        """In place, on float32. Adding in float64, then rounding, hides the noise's low bits."""
        assert values.dtype == torch.float32
        for part in torch.split(values.view(-1), _AT_A_TIME):
            part.copy_(self.normal(len(part)).mul_(deviation).to(part.device).add_(part))
        return values
