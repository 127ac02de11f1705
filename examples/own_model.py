"""Your own network, Datasets and augmentation: made-up signals, of a slow or a fast rhythm.

python examples/own_model.py OUT
"""

import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

import secure_fed


def recordings(noise, count=120):
    fast = torch.randint(2, (count,))
    phase = 6.3 * torch.rand(count, 1) + torch.arange(64) * (0.3 + 0.5 * fast[:, None])
    return TensorDataset((phase.sin() + noise * torch.randn(count, 64))[:, None], fast)


def network():
    """Any module that maps a batch of rows to (rows, features)."""
    layers = nn.Conv1d(1, 16, 15), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.LayerNorm(16))


def shifted(row):
    return row.roll(int(torch.randint(64, ())), -1) + 0.2 * torch.randn_like(row)


torch.manual_seed(0)
noise = {"north": 0.1, "south": 0.3, "west": 0.5}
target = recordings(0.7)  # its labels are used for scoring only
study = secure_fed.Study(
    {
        "rounds": 6,
        "data": {"kind": "tensors", "shape": [1, 64], "classes": ["slow", "fast"]},
        "sites": {name: {"dataset": recordings(noise[name]), "rows": 120} for name in noise},
        "target": {"dataset": target},
        "model": {"extractor": network},
        "training": {"strong_view": shifted},
    }
)
run = secure_fed.simulate(study, sys.argv[1])
print(f"Accuracy on the target: {run.metrics['accuracy']:.0%}")

model = secure_fed.load_model(run, extractor=network)
print("Its first recording is", model.classes[model(model.read(target))[0].argmax()])
