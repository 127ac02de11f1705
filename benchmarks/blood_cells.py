"""What `init` drafts for blood cells from three laboratories, each with its own stain.

The larger of the two source laboratories is cut into two sites. Finished runs are kept.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks import studies
from benchmarks.feature_cache import cached_features
from secure_fed.coordinator.monitor import Monitor
from secure_fed.simulation.simulation import Simulation
from secure_fed.storage import write_json
from secure_fed.study.keys.backbones import DINOV2_SIZE

KEPT = {"model.colour": "kept"}
# name -> the ε that `init` is given, and the keys that are then changed
ROWS = {
    "No DP": (None, {}),
    "No DP, colours kept": (None, KEPT),
    "ε = 30": (30, {}),
    "ε = 3": (3, {}),
}


def study_of(target, epsilon, data, scratch):
    sites = {name: studies.photograph_arrays(data, name, DINOV2_SIZE) for name in studies.BLOOD}
    np.savez(scratch / "target.npz", **sites.pop(target))
    whole = sites.pop(largest := max(sites, key=lambda name: len(sites[name]["y"])))
    order = np.random.default_rng(0).permutation(len(whole["y"]))
    for number, half in enumerate(np.array_split(order, 2)):
        sites[f"{largest}-{number}"] = {key: value[half] for key, value in whole.items()}
    for name, arrays in sites.items():
        np.savez(scratch / f"{name}.npz", **arrays)
    paths = [scratch / f"{name}.npz" for name in sites]
    return studies.drafted(scratch, paths, scratch / "target.npz", epsilon=epsilon)


def result(row, target, run, out):
    if not (path := out / "runs" / f"{row}-{target}-{run}.json").exists():
        with tempfile.TemporaryDirectory() as folder:
            (epsilon, keys), scratch = ROWS[row], Path(folder)
            study = study_of(target, epsilon, out / "data", scratch)
            study = study.replace(keys | {"seed": run, "precision": "mixed"})
            Simulation(study, scratch / "run").run(Monitor())
            metrics = json.loads((scratch / "run/metrics.json").read_text())
        write_json(path, {key: metrics[key] for key in ("method", "accuracy", "balanced_accuracy")})
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=studies.BLOOD, help="only these")
    parser.add_argument("--row", action="append", choices=ROWS, help="only these")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out" / "blood-cells")
    given = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Target | Study | Method | Accuracy | Balanced accuracy | Each run |\n" + "|---" * 6 + "|"
    )
    with cached_features(given.out / "features.sqlite"):
        for target in given.target or studies.BLOOD:
            for row in given.row or ROWS:
                runs = [result(row, target, run, given.out) for run in range(given.runs)]
                plain, balanced = (
                    100 * np.array([run[key] for run in runs])
                    for key in ("accuracy", "balanced_accuracy")
                )
                cells = f"`{runs[0]['method']}` | {plain.mean():.1f} | {balanced.mean():.1f}"
                each = ", ".join(f"{value:.0f}" for value in balanced)
                print(f"| {target} | {row} | {cells} | {each} |", flush=True)


if __name__ == "__main__":
    main()
