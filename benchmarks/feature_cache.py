"""Let each image or text pass a fixed network once in a whole benchmark, not once in each run."""

import hashlib
import sqlite3
from contextlib import closing, contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

from secure_fed.learning import networks
from secure_fed.learning.dinov2 import Dinov2
from secure_fed.learning.hog import Hog
from secure_fed.learning.resnets import build_resnet
from secure_fed.learning.text_encoder import TextEncoder


@contextmanager
def cached_features(path):
    """While it lasts, features are kept in this file, by the network and the image's hash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        closing(sqlite3.connect(path, timeout=60)) as kept,
        _through(kept, Dinov2),
        _through(kept, Hog),
        _through(kept, TextEncoder, "pooled"),  # it must be frozen, and always the same one
        patch.object(networks, "build_resnet", partial(_resnet, kept)),
    ):
        yield


def _through(kept, kind, method="forward"):
    compute = getattr(kind, method)

    def forward(network, x):
        return _features(kept, kind.__name__, partial(compute, network), x)

    return patch.object(kind, method, forward)


def _resnet(kept, model, *, pretrained):
    front, trained = build_resnet(model, pretrained=pretrained)
    if pretrained and model.freeze == "all":
        front.forward = partial(_features, kept, f"ResNet_{model.sha256[:16]}", front.forward)
    return front, trained


def _features(kept, table, compute, x):
    kept.execute(f"CREATE TABLE IF NOT EXISTS {table} (image PRIMARY KEY, value)")
    keys = [hashlib.sha1(row.contiguous().numpy(), usedforsecurity=False).digest() for row in x]
    query = f"SELECT * FROM {table} WHERE image = ?"
    found = dict(row for key in keys for row in kept.execute(query, [key]))
    if new := {key: place for place, key in enumerate(keys) if key not in found}:
        values = (row.float().numpy().tobytes() for row in compute(x[[*new.values()]]))
        found |= zip(new, values, strict=True)
        with kept:
            kept.executemany(f"REPLACE INTO {table} VALUES (?, ?)", found.items())
    return torch.from_numpy(np.stack([np.frombuffer(found[key], np.float32) for key in keys]))
