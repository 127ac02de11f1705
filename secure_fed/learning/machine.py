"""The device that a party computes on, and its seeded random streams."""

import secrets

import torch
from torch import Generator

from secure_fed.errors import InputError
from secure_fed.protocols.derive import digest


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is cuda, but torch finds no GPU; use --set device=auto")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def mixes_precision(precision: str, device: torch.device) -> bool:
    """Whether networks run in bfloat16. `auto` does so on a GPU that has it in hardware."""
    if precision == "auto":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return precision == "mixed"


def seeded(seed: int | None, *context: object) -> Generator:
    """A stream for one use, so that no use depends on what ran before it. None: unrepeatable."""
    number = secrets.randbits(63)
    if seed is not None:
        number = int.from_bytes(digest("learning", seed, *context)[:7], "big")
    return Generator().manual_seed(number)
