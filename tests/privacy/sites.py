"""A site's real method under DP, with its randomness pinned so that two runs can be compared."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from secure_fed import Study
from secure_fed.privacy.account import Account
from secure_fed.privacy.accounting import PrivacyPlan
from secure_fed.privacy.randomness import SecureRandom
from tests import texts

RESNET = {"name": "resnet18", "sha256": "0" * 64}


def model_settings(model, keys=None):
    """Each phase is one step, on all rows."""
    name = model.get("name", "custom")
    data = {"kind": "images", "image_size": 32 if name.startswith("resnet") else 16}
    if name in ("mlp", "custom"):
        data = {"kind": "tensors", "shape": [4]}
    if name == "unet":
        data |= {"task": "segmentation", "image_size": 24}
    if name == "encoder":
        data, model = texts.data_keys(), texts.model_keys(**model)
    if name in ("cnn1d", "spectra"):
        data = {"kind": "signals", "shape": [2, 16]}
    study = {
        "method": "fedavg",
        "rounds": 2,
        "data": data | {"classes": ["no", "yes"]},
        "sites": {site: {"rows": 10} for site in "abc"},
        "target": {"path": "target"},
        "model": model,
        "privacy": {"epsilon": 1, "clip_norm": 0.5, "physical_batch_size": 3},
    }
    if name == "unet":
        study["training"] = {"epochs": 1, "crop": 16}
    return Study(study).replace(keys or {}).compiled.plan


class UnlimitedAccount(Account):
    """It allows every release again and again."""

    def __init__(self, settings):
        releases = tuple(replace(r, noise_multiplier=1) for r in settings.mechanisms("a"))
        self.plan, self.random = PrivacyPlan(1, 1e-5, releases), SecureRandom()
        self.sums = {}  # release -> the tensors that were to be noised

    def spend(self, name, round_):
        self.sums[name] = seen = []

        def add_noise(values, deviation):
            seen.append(values.flatten().double().clone())
            return values.fill_(1e-3)  # so that all runs see the same noised values

        self.random.add_noise = add_noise
        return self.plan[name]


@contextmanager
def pinned_draws():
    """A row keeps its slot and its augmentation when another is put in front of it."""
    draws = torch.randint(2**40, (4096,), generator=torch.Generator().manual_seed(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SecureRandom, "integers", lambda _, n, limit: draws[:n].flip(0) % limit)
        yield
