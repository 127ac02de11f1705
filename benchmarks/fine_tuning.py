"""A pretrained ResNet-18, fine-tuned or frozen, on a domain that it has not seen.

    python -m benchmarks.fine_tuning pacs pacs-frozen office-frozen [--runs 3]

Each source domain is dealt to two sites if there would be fewer than three. Only `copa` and `gala`
are given the target's images. Finished runs are kept, so it resumes. Fine-tuning is in mixed
precision, except on a CPU that would be slowed by it.
"""

import argparse
import hashlib
import json
import math
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
import torchvision

from benchmarks import studies
from benchmarks.studies import OFFICE, PACS
from secure_fed.coordinator.monitor import Monitor
from secure_fed.data.read import read
from secure_fed.data.rows import as_input
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.machine import emulates_bfloat16, pick_device
from secure_fed.learning.pretrained import pretrained_weights
from secure_fed.learning.resnets import imagenet_scaling
from secure_fed.simulation.simulation import Simulation
from secure_fed.storage import write_json

PIXELS, ROUNDS = 96, 6
POOLED = "Pooled rows, plain PyTorch"
PRECISION = "full" if emulates_bfloat16(pick_device("auto")) else "mixed"
TUNED = {"model.freeze": "none", "rounds": ROUNDS, "precision": PRECISION}
COPA_DG = TUNED | {"method": "copa-dg"}
FROZEN = {f"`{name}`": {"method": name} for name in ("fedavg", "copa-dg", "copa", "gala")}
FINE_TUNED = {
    "`fedavg`": TUNED | {"method": "fedavg"},
    POOLED: TUNED | {"method": "fedavg"},
    "`copa-dg`": COPA_DG,
    "`copa`": TUNED | {"method": "copa"},
    "`copa-dg`, no HBIN": COPA_DG | {"model.norm": "batch"},
    "`copa-dg`, no frozen heads": COPA_DG | {"copa.peer_weight": 0.0},
}
TABLES = {
    "pacs": (PACS, FINE_TUNED),
    "pacs-frozen": (PACS, FROZEN),
    "office-frozen": (OFFICE, FROZEN),
}


def study_of(keys, domains, target, data, scratch):
    sources, paths = [name for name in domains if name != target], []
    for name in sources:
        arrays = studies.photograph_arrays(data, name, PIXELS)
        order = np.random.default_rng(0).permutation(len(arrays["y"]))
        for number, hand in enumerate(np.array_split(order, 1 if len(sources) > 2 else 2)):
            paths.append(scratch / f"{name}-{number}.npz")
            np.savez(paths[-1], **{key: value[hand] for key, value in arrays.items()})
    np.savez(own := scratch / "target.npz", **studies.photograph_arrays(data, target, PIXELS))
    study = studies.drafted(scratch, paths, own if keys["method"] in ("copa", "gala") else None)
    common = {"model.name": "resnet18", "data.image_size": PIXELS, "evaluation.holdout": 0.0}
    return study.replace(common | {"evaluation.path": own} | keys)


class KeptFeatures:
    """Rows pass a frozen front once for all runs, and each run is charged the time."""

    def __init__(self):
        self._kept, self._prepare, self.seconds_saved = {}, Extractor.prepare, 0.0

    def __call__(self, extractor, x):
        key = hashlib.sha256(x.contiguous().numpy()).digest(), extractor._encoding
        if key in self._kept:
            self.seconds_saved += self._kept[key][1]
        else:
            started = time.thread_time()
            self._kept[key] = self._prepare(extractor, x), time.thread_time() - started
        return self._kept[key][0]


FEATURES = KeptFeatures()


def clock():
    return time.process_time() + FEATURES.seconds_saved


def federated(study, scratch):
    with patch.object(Extractor, "prepare", lambda extractor, x: FEATURES(extractor, x)):
        Simulation(study, scratch / "run").run(Monitor())
    return json.loads((scratch / "run/metrics.json").read_text())["accuracy"]


def pooled(study, scratch):
    """The same start, statistics, rates and epochs, on all sites' rows together."""
    plan = study.compiled.plan
    parts = [read(site.source, plan.data, "required").as_tensors() for site in plan.sites.values()]
    x, y = torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts])
    test, training = read(scratch / "target.npz", plan.data, "required").as_tensors(), plan.training
    torch.manual_seed(plan.seed)
    net, scaling = torchvision.models.resnet18(), imagenet_scaling()
    net.load_state_dict(pretrained_weights(plan.model))
    net.fc = torch.nn.Linear(net.fc.in_features, plan.outputs)
    *backbone, weight, bias = net.parameters()
    head = {
        "params": [torch.nn.init.zeros_(weight), torch.nn.init.zeros_(bias)],
        "lr": training.learning_rate * training.head_rate_factor,
    }
    optimiser = torch.optim.SGD(
        [{"params": backbone}, head],
        training.learning_rate,
        training.momentum,
        weight_decay=training.weight_decay,
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, plan.rounds)

    def logits(images):
        with torch.autocast("cpu", torch.bfloat16, enabled=plan.precision == "mixed"):
            inputs = scaling(as_input(images)).contiguous(memory_format=torch.channels_last)
            return net(inputs).float()

    net.train(plan.model.statistics != "pretrained")
    for _ in range(plan.rounds):
        for _ in range(training.epochs):
            order = torch.randperm(len(y))
            for batch in order.tensor_split(math.ceil(len(y) / training.batch_size)):
                optimiser.zero_grad()
                F.cross_entropy(logits(x[batch]), y[batch]).backward()
                optimiser.step()
        schedule.step()
    net.eval()
    with torch.no_grad():
        called = torch.cat([logits(piece).argmax(1) for piece in test.x.split(100)])
    return float((called == test.y).float().mean())


def result(title, row, target, run, out):
    """The accuracy in %, and the CPU seconds."""
    domains, rows = TABLES[title]
    name = "".join(filter(str.isalnum, row))
    if not (path := out / "runs" / f"{title}-{name}-{target}-{run}.json").exists():
        with tempfile.TemporaryDirectory() as folder:
            study = study_of(rows[row] | {"seed": run}, domains, target, out / "data", Path(folder))
            started = clock()
            accuracy = (pooled if row == POOLED else federated)(study, Path(folder))
        write_json(path, {"accuracy": 100 * accuracy, "seconds": clock() - started})
    found = json.loads(path.read_text())
    return found["accuracy"], found["seconds"]


def table(title, targets, rows, runs, out):
    print(f"\n{title}\n\n| | {' | '.join(targets)} | Mean | Against the first | CPU s a run |")
    print("|---" * (len(targets) + 4) + "|")
    first = None
    for row in rows:
        found = [
            [result(title, row, target, run, out) for target in targets] for run in range(runs)
        ]
        scores, seconds = np.mean(found, 0).T
        first = first or scores.mean()
        cells = " | ".join(f"{score:.1f}" for score in (*scores, scores.mean()))
        gain = f"{scores.mean() - first:+.1f}, {scores.mean() / first:.2f}×"
        print(f"| {row} | {cells} | {gain} | {seconds.mean():.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--target", action="append", help="only these targets")
    parser.add_argument("--row", action="append", help="only the rows whose names hold these")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out" / "fine-tuning")
    given = parser.parse_args()
    torch.set_num_threads(1)
    (given.out / "data").mkdir(parents=True, exist_ok=True)
    for title in given.tables:
        domains, rows = TABLES[title]
        targets = [name for name in domains if name in (given.target or domains)]
        wanted = [row for row in rows if any(part in row for part in given.row or [""])]
        table(title, targets, wanted, given.runs, given.out)


if __name__ == "__main__":
    main()
