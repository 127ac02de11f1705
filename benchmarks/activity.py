"""What `init` drafts for body-worn sensors, with each of six people as the unlabelled target.

The other five people are the sites. Every run goes through masked sums. Finished runs are kept.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import studies
from secure_fed.coordinator.monitor import Monitor
from secure_fed.simulation.simulation import Simulation
from secure_fed.storage import write_json

PEOPLE = [f"p{number}" for number in range(1, 7)]
# name -> the ε that `init` is given, and the keys that are then changed
ROWS = {
    "copa": (None, {}),
    "fedavg": (None, {"method": "fedavg", "target.adapt": True}),  # scored before that too
    "gala": (None, {"method": "gala"}),
    "spectra": (None, {"model.name": "spectra"}),
    "epsilon-3": (3, {}),
    "epsilon-1": (1, {}),
}


def result(row, target, run, out):
    if not (path := out / f"{row}-{target}-{run}.json").exists():
        files = {name: studies.DATA / "activity" / f"{name}.npz" for name in PEOPLE}
        (epsilon, keys), own, start = ROWS[row], files.pop(target), time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            study = studies.drafted(Path(folder), list(files.values()), own, epsilon=epsilon)
            study = study.replace(keys | {"seed": run, "simulation.workers": 1})
            Simulation(study, Path(folder, "run")).run(Monitor())
            metrics = json.loads(Path(folder, "run/metrics.json").read_text())
        after = metrics["accuracy"]
        before = metrics["rounds"][-1]["notes"].get("accuracy_before_adaptation", after)
        found = {"method": metrics["method"], "before": before, "after": after}
        write_json(path, found | {"cpu_seconds": time.process_time() - start})
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=PEOPLE, help="only these")
    parser.add_argument("--row", action="append", choices=ROWS, help="only these")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out" / "activity")
    given = parser.parse_args()
    torch.set_num_threads(1)
    targets = given.target or PEOPLE
    print(f"| Study | Method | {' | '.join(targets)} | Mean | CPU seconds |")
    print("|---" * (len(targets) + 4) + "|")
    for row in given.row or ROWS:
        runs = [[result(row, t, run, given.out) for t in targets] for run in range(given.runs)]
        seconds = np.mean([[each["cpu_seconds"] for each in run] for run in runs])
        adapted = {"before": row, "after": f"{row}, with its head adapted"}
        for key, name in (adapted if "target.adapt" in ROWS[row][1] else {"after": row}).items():
            means = 100 * np.mean([[each[key] for each in run] for run in runs], axis=0)
            cells = " | ".join(f"{value:.1f}" for value in (*means, means.mean()))
            print(f"| {name} | `{runs[0][0]['method']}` | {cells} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
