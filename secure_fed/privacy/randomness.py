"""Noise and sampling from AES-CTR, keyed by the operating system. No seed can reach it."""

import math
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_AT_A_TIME = 2**16
_TWISTER = slice(3, 3 + 624)  # where a torch generator's state, as int64, has its 624 words


class SecureRandom:
    def __init__(self) -> None:
        self._stream = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()

    def random_bytes(self, count: int) -> bytes:
        return self._stream.update(bytes(count))

    def uniform(self, count: int) -> Tensor:
        """Return uniform float64 values in (0, 1], on a grid of 2⁻⁵³."""
        bits = np.frombuffer(self.random_bytes(8 * count), np.uint64) >> np.uint64(11)
        return torch.from_numpy(bits.view(np.int64)).add_(1).double().mul_(2.0**-53)

    def poisson_sample(self, rows: int, rate: float) -> Tensor:
        """Return the indices of a sample that takes each row independently at this rate."""
        return (self.uniform(rows) <= rate).nonzero()[:, 0]

    def integers(self, count: int, limit: int) -> Tensor:
        """Return uniform integers from 0 to `limit` - 1."""
        return self.uniform(count).mul_(limit).ceil_().long().sub_(1)

    def generator_state(self) -> Tensor:
        """Return a whole state for a torch generator, which keeps only 32 bits of a seed."""
        state = torch.Generator().get_state()
        state.view(torch.int64)[_TWISTER] = self.integers(624, 2**32)
        return state

    def reseed_torch(self) -> None:
        """Give torch's global generators, from which dropout draws, a state of their own."""
        torch.set_rng_state(self.generator_state())
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(int(self.integers(1, 2**53)))

    def normal(self, count: int) -> Tensor:
        radius, angle = self.uniform(count + count % 2).view(2, -1)
        radius.log_().mul_(-2).sqrt_()
        angle.mul_(2 * math.pi)
        return torch.cat([radius * angle.cos(), radius * angle.sin()])[:count]

    def add_noise(self, values: Tensor, deviation: float) -> Tensor:
        """Add Gaussian noise in place. Rounding the sum to float32 hides the noise's low bits."""
        for part in torch.split(values.view(-1), _AT_A_TIME):
            part.copy_(self.normal(len(part)).mul_(deviation).to(part.device).add_(part).float())
        return values
