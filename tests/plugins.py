"""A package of a user's own code, as if it were installed."""

import sys

import pytest

from secure_fed import plugins

LAB = """
import torch

def network():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(5, 7))

def read(path, split):
    return [torch.zeros(5)] * 3
"""


class Lab:
    """An installed package that offers the entry points `lab-net` and `lab-files`."""

    @property
    def imported(self):
        return "lab_code" in sys.modules

    def forget(self):
        """As in a new process."""
        sys.modules.pop("lab_code", None)
        plugins._found.clear()
        plugins._given.clear()


@pytest.fixture
def lab(tmp_path, monkeypatch):
    (about := tmp_path / "installed/lab-1.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (about / "entry_points.txt").write_text(
        f"[{plugins.GROUP}]\nlab-net = lab_code:network\nlab-files = lab_code:read\n"
    )
    (about.parent / "lab_code.py").write_text(LAB)
    monkeypatch.syspath_prepend(about.parent)
    monkeypatch.setattr(plugins, "_found", set())
    monkeypatch.setattr(plugins, "_given", {})
    yield Lab()
    sys.modules.pop("lab_code", None)
