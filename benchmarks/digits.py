"""Accuracy on a digits target, from the other four sets, against FedAvg."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.studies import DIGITS, digits_study
from secure_fed import simulate
from secure_fed.study.study import parse_overrides


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=DIGITS, default="mnistm")
    parser.add_argument("--methods", default="fedavg,copa-dg,copa,gala", help="baseline first")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Method | Accuracy by seed | Mean | Against the first | Seconds a run |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder, baseline = Path(scratch), None
        study = digits_study(folder, arguments.target).replace(parse_overrides(arguments.set))
        for method in arguments.methods.split(","):
            runs = [
                simulate(
                    study.replace({"method": method, "seed": seed}),
                    folder / f"{method}-{seed}",
                    progress=False,
                ).metrics
                for seed in range(arguments.seeds)
            ]
            accuracies = np.array([100 * run["accuracy"] for run in runs])
            mean = accuracies.mean()
            baseline = baseline or mean
            print(
                f"| `{method}` | {', '.join(f'{value:.1f}' for value in accuracies)} | {mean:.1f} "
                f"| {mean - baseline:+.1f} points, {mean / baseline:.2f}× "
                f"| {np.mean([run['seconds'] for run in runs]):.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
