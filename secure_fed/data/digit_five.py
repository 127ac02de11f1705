"""The `digit-five` reader: that benchmark's published MATLAB files, each laid out its own way."""

from pathlib import Path

import numpy as np
import torch
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from secure_fed.data.datasets import Benchmark
from secure_fed.errors import InputError

_MOST = {"train": 25_000, "test": 9000}  # the benchmark's sizes; USPS has fewer


def read_mat(path: Path, split: str) -> Benchmark:
    """Read one split of a Digit-Five file. SVHN has a file for each split; the others hold both."""
    try:
        file = loadmat(path)
        if "dataset" in file:  # USPS
            x, y = file["dataset"][int(split == "test")]
            x = np.rint(x.transpose(0, 2, 3, 1) * 255)
        elif "X" in file:  # SVHN
            x, y = file["X"].transpose(3, 0, 1, 2), file["y"]
        elif "train_data" in file:  # SynthDigits
            x, y = file[f"{split}_data"], file[f"{split}_label"]
        else:  # MNIST or MNIST-M, with one-hot labels
            x, y = file[f"{split}_32" if "train_32" in file else split], file[f"label_{split}"]
            y = y.argmax(1)
        x = x.reshape(*x.shape[:3], -1).transpose(0, 3, 1, 2)
    except (KeyError, ValueError, OSError, MatReadError) as error:
        raise InputError(
            f"{path} is not one of Digit-Five's .mat files ({error}); give one as published"
        ) from None
    labels = y.reshape(-1).astype(np.int64) % 10  # some files call zero 10
    return Benchmark(torch.from_numpy(x.astype(np.uint8)), torch.from_numpy(labels), _MOST[split])
