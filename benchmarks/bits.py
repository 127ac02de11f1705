"""Accuracy on the digits with 16-bit updates, against 32 bits on the same seeds."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.studies import digits_study
from secure_fed.coordinator.monitor import Monitor
from secure_fed.simulation.simulation import Simulation


def run(study, out):
    """Accuracy in %, and megabytes up and down."""
    Simulation(study, out).run(Monitor())
    metrics = json.loads((out / "metrics.json").read_text())
    up, down = (sum(s[key] for s in metrics["steps"]) / 1e6 for key in ("bytes_up", "bytes_down"))
    return 100 * metrics["accuracy"], up, down


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="usps")
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Method | Bits | Accuracy by seed, % | Mean | Up, MB | Down, MB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        study = digits_study(Path(scratch), arguments.target, arguments.rows)
        for method, bits in ((m, b) for m in ("gala", "copa") for b in (32, 16)):
            keys = {"method": method, "aggregation.bits": bits}
            runs = (
                run(study.replace(keys | {"seed": seed}), Path(scratch, f"{method}{bits}-{seed}"))
                for seed in range(arguments.seeds)
            )
            scores, up, down = zip(*runs, strict=True)
            each, mean = ", ".join(f"{score:.1f}" for score in scores), statistics.mean(scores)
            row = f"| `{method}` | {bits} | {each} | {mean:.1f} | {up[0]:.0f} | {down[0]:.0f} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
