"""Small images that stand in for real ones, so that a run on frozen features takes seconds.

A stand-in's colour is a number, and the frozen network is replaced by a table that gives the real
image's features for that number. Every sum is therefore the one that the real images would give.
"""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import studies
from secure_fed import Study
from secure_fed.learning import extractor, networks
from secure_fed.study.keys.backbones import DINOV2

PIXELS = {"resnet18": 32, DINOV2: 28}
_DIGITS = np.array([1, 256, 256**2])


class StandIns:
    def __init__(self, network, pixels, folder):
        data = {"kind": "images", "classes": ["a", "b"], "image_size": pixels}
        sites = {name: {"rows": 100} for name in "abc"}
        plan = Study({"data": data, "sites": sites, "model": {"name": network}}).compiled.plan
        self._real, self._pixels, self._folder = extractor.Extractor(plan), pixels, folder
        self._side, self._table, self._domains = PIXELS[network], torch.zeros(0), {}

    def arrays(self, name):
        """A domain's stand-ins and labels, as an `.npz` holds them."""
        if name not in self._domains:
            real = studies.photograph_arrays(self._folder, name, self._pixels)
            features = self._real.prepare(torch.from_numpy(real["x"]).permute(0, 3, 1, 2))
            numbers = len(self._table) + np.arange(len(features))
            self._table = torch.cat([self._table, features])
            colours = (numbers[:, None] // _DIGITS % 256).astype(np.uint8)
            x = np.tile(colours[:, None, None], (1, self._side, self._side, 1))
            self._domains[name] = {"x": x, "y": real["y"]}
        return self._domains[name]

    def _features(self, x):
        colours = ((x[:, :, 0, 0] + 1) * 127.5).round().long()
        return self._table[colours @ torch.from_numpy(_DIGITS) % len(self._table)]

    @contextmanager
    def in_use(self):
        """While it lasts, every party's network is the table."""
        front = torch.nn.Identity()
        front.forward = self._features
        network = networks.Network(front, self._real.module, self._real.width)
        with (
            patch.object(networks, "build_network", lambda *_, **__: network),
            patch.object(extractor, "build_network", lambda *_, **__: network),
            patch.object(extractor, "has_frozen_encoder", lambda _: False),  # so none is kept
        ):
            yield
