"""The Flower example, with a real SuperLink and SuperNodes, in a light install of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_example(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "FLWR_TELEMETRY_ENABLED": "0"}
    command = [ROOT / "examples/flower/run.sh", tmp_path]
    subprocess.run(command, check=True, cwd=ROOT, env=environment, timeout=900)
