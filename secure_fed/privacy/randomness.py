"""Noise and sampling from AES-CTR, keyed by the operating system. No seed can reach it."""

import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from secure_fed.arrays import Kind, as_tensor, cast, is_tensor, library_of, of_kind

if TYPE_CHECKING:
    from torch import Tensor

_AT_A_TIME = 2**16
_TWISTER = slice(3, 3 + 624)  # where a torch generator's state, as int64, has its 624 words


class SecureRandom:
    """A stream of random draws. Only the three methods that serve a network import torch."""

    def __init__(self) -> None:
        self._stream = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()

    def random_bytes(self, count: int) -> bytes:
        return self._stream.update(bytes(count))

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Return uniform float64 values in (0, 1], on a grid of 2⁻⁵³."""
        bits = np.frombuffer(self.random_bytes(8 * count), np.uint64) >> np.uint64(11)
        bits += np.uint64(1)
        return np.asarray(bits.view(np.int64) * 2.0**-53, np.float64)

    def poisson_sample(self, rows: int, rate: float) -> NDArray[np.intp]:
        """Return the indices of a sample that takes each row independently at this rate."""
        return np.flatnonzero(self.uniform(rows) <= rate)

    def normal(self, count: int, *, tensor: bool = False) -> Any:
        """Return standard normal float64 values, by the Box–Muller transform."""
        draws = of_kind(self.uniform(count + count % 2), tensor=tensor)
        on, (radius, angle) = library_of(draws), draws.reshape(2, len(draws) // 2)
        on.log(radius, out=radius)
        radius *= -2
        on.sqrt(radius, out=radius)
        angle *= 2 * math.pi
        cosines = on.cos(angle)
        on.sin(angle, out=angle)
        angle *= radius
        radius *= cosines
        return draws[:count]

    def add_noise(self, values: Kind, deviation: float) -> Kind:
        """Add Gaussian noise in place. Rounding the sum to float32 hides the noise's low bits.

        Raises:
            RuntimeError: If the values are not contiguous, and so cannot be changed in place.
        """
        if not (is_tensor(values) or values.flags.c_contiguous):
            raise RuntimeError("noise is added in place, which needs a contiguous array")
        flat: Any = values.view(-1) if is_tensor(values) else values.reshape(-1)
        for start in range(0, len(flat), _AT_A_TIME):
            part = flat[start : start + _AT_A_TIME]
            noised = self.normal(len(part), tensor=is_tensor(part))
            noised = library_of(part).asarray(noised, device=part.device)
            noised *= deviation
            noised += part
            part[:] = cast(noised, "float32")
        return values

    def integers(self, count: int, limit: int) -> "Tensor":
        """Return a tensor of uniform integers from 0 to `limit` - 1."""
        return as_tensor(np.ceil(self.uniform(count) * limit).astype(np.int64) - 1)

    def generator_state(self) -> "Tensor":
        """Return a whole state for a torch generator, which keeps only 32 bits of a seed."""
        import torch

        state = torch.Generator().get_state()
        state.view(torch.int64)[_TWISTER] = self.integers(624, 2**32)
        return state

    def reseed_torch(self) -> None:
        """Give torch's global generators, from which dropout draws, a state of their own."""
        import torch

        torch.set_rng_state(self.generator_state())
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(int(self.integers(1, 2**53)))
