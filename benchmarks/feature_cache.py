"""Let each image pass DINOv2 once for a whole benchmark, and not once in each of its runs."""

import hashlib
import sqlite3
from contextlib import closing, contextmanager
from unittest.mock import patch

import numpy as np
import torch

from secure_fed.learning.dinov2 import Dinov2


@contextmanager
def cached_features(path):
    """While it lasts, the pinned network's features are kept in this file, by the image's hash."""
    compute = Dinov2.forward

    def forward(network, x):
        keys = [hashlib.sha1(row.contiguous().numpy(), usedforsecurity=False).digest() for row in x]
        with closing(sqlite3.connect(path, timeout=60)) as kept, kept:
            kept.execute("CREATE TABLE IF NOT EXISTS features (image PRIMARY KEY, value)")
            query = "SELECT * FROM features WHERE image = ?"
            found = dict(row for key in keys for row in kept.execute(query, [key]))
            if new := {key: place for place, key in enumerate(keys) if key not in found}:
                values = (row.numpy().tobytes() for row in compute(network, x[[*new.values()]]))
                found |= zip(new, values, strict=True)
                kept.executemany("REPLACE INTO features VALUES (?, ?)", found.items())
        return torch.from_numpy(np.stack([np.frombuffer(found[key], np.float32) for key in keys]))

    path.parent.mkdir(parents=True, exist_ok=True)
    with patch.object(Dinov2, "forward", forward):
        yield
