"""The device that a party computes on, and its seeded random streams."""

import logging
import secrets
from functools import cache

import torch
from torch import Generator

from secure_fed.errors import InputError
from secure_fed.protocols.derive import digest

log = logging.getLogger("secure_fed")


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is cuda, but torch finds no GPU; use --set device=auto")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def mixes_precision(precision: str, device: torch.device) -> bool:
    """Return whether the whole network runs in bfloat16. `auto` does so on a GPU that has it."""
    if precision == "auto":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "mixed" and emulates_bfloat16(device):
        _warn_of_emulation()
    return precision == "mixed"


def is_x86() -> bool:
    """Return whether torch uses this CPU as an x86 with AVX2 or AVX-512."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def emulates_bfloat16(device: torch.device) -> bool:
    """Return whether this is an x86 CPU without bfloat16, which mixed precision slows."""
    has_it = torch.cpu._is_avx512_bf16_supported()  # Torch 2.6 has no public test.
    return device.type == "cpu" and is_x86() and not has_it


@cache
def _warn_of_emulation() -> None:
    log.warning(
        "precision is mixed, but this CPU has no bfloat16, so training can take two to ten times "
        "as long; set precision to auto"
    )


def seeded(seed: int | None, *context: object) -> Generator:
    """Return an independent generator for one use. With a seed of None it is not repeatable."""
    number = secrets.randbits(63)
    if seed is not None:
        number = int.from_bytes(digest("learning", seed, *context)[:7], "big")
    return Generator().manual_seed(number)
