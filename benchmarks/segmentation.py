"""Dice on retinal vessels, with each source as the unlabelled target in turn.

The study is the one that `init --task segmentation` drafts, and its sums are masked. The run sees
no mask of the target, and `evaluate` scores the last model. Finished runs are kept.
"""

import argparse
import json
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import secure_fed
from benchmarks import studies
from secure_fed.app.drafting.draft import draft_study
from secure_fed.coordinator.monitor import Monitor
from secure_fed.simulation.simulation import Simulation
from secure_fed.storage import write_json

SOURCES = ("drive", "stare", "chase", "avwide")
ROWS = {
    "copa": {"method": "copa"},
    "fedavg": {"method": "fedavg"},
    "gala": {"method": "gala"},
    "copa-dg": {"method": "copa-dg"},
    "fedavg-augmented": {"method": "fedavg", "training.augment": True},
    "copa-epsilon-8": {"method": "copa", "privacy.epsilon": 8},
    "fedavg-epsilon-8": {"method": "fedavg", "privacy.epsilon": 8},
}


def result(row, target, run, out):
    if not (path := out / "runs" / f"{row}-{target}-{run}.json").exists():
        if not (data := out / "data").exists():
            with tarfile.open(studies.DATA / "retina.tar") as archive:
                archive.extractall(data, filter="data")
        with tempfile.TemporaryDirectory() as folder:
            scratch, sites = Path(folder), [data / name for name in SOURCES if name != target]
            draft_study(sites, data / target, None, scratch / "study.toml", task="segmentation")
            keys = ROWS[row] | {"seed": run, "target.path": str(data / target / "images")}
            started = time.process_time()
            study = secure_fed.Study.load(scratch / "study.toml", keys)
            Simulation(study, scratch / "run").run(Monitor())
            seconds = time.process_time() - started
            scores = secure_fed.evaluate(scratch / "run", data / target, scratch / "scores")
        write_json(path, {"dice": scores["dice"], "iou": scores["iou"], "seconds": seconds})
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=SOURCES, help="only these")
    parser.add_argument("--row", action="append", choices=ROWS, help="[default: copa and fedavg]")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out" / "segmentation")
    given = parser.parse_args()
    torch.set_num_threads(1)
    targets = [name for name in SOURCES if name in (given.target or SOURCES)]
    print(f"| Study | {' | '.join(targets)} | Mean | Each run's mean | CPU seconds a run |")
    print("|---" * (len(targets) + 4) + "|")
    for row in given.row or ("copa", "fedavg"):
        runs = [[result(row, t, run, given.out) for t in targets] for run in range(given.runs)]
        dice, seconds = (
            np.array([[r[k] for r in own] for own in runs]) for k in ("dice", "seconds")
        )
        means = " | ".join(f"{value:.3f}" for value in (*dice.mean(0), dice.mean()))
        each = ", ".join(f"{value:.3f}" for value in dice.mean(1))
        print(f"| {row} | {means} | {each} | {seconds.mean():.0f} |", flush=True)


if __name__ == "__main__":
    main()
