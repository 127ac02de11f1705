"""Flower's pins conflict with ours, so all that needs it runs in the example's own venv."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_example_and_the_plug_in(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "FLWR_TELEMETRY_ENABLED": "0"}
    python = tmp_path / "venv/bin/python"
    for command in (
        [ROOT / "examples/flower/run.sh", tmp_path],
        [python, "-m", "pip", "install", "--quiet", "pytest"],
        [python, "-m", "pytest", "--noconftest", "tests/flower"],
    ):
        subprocess.run(command, check=True, cwd=ROOT, env=environment, timeout=900)
