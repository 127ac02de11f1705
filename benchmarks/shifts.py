"""COPA and GALA against FedAvg where the target's stain or class mix differs from the sites'.

    python -m benchmarks.shifts blood photographs uneven [--network resnet18] [--runs 3]
    python -m benchmarks.shifts criteria

Every run goes through masked sums, and finished runs are kept, so it resumes. `criteria` reads
the kept runs, and tells how well each figure that needs no labels tracks the true accuracy.
"""

import argparse
import json
import tempfile
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import studies, unlabelled
from benchmarks.dp_recipes import kept
from benchmarks.feature_cache import cached_features
from benchmarks.stand_ins import StandIns
from benchmarks.studies import BLOOD, OFFICE, PACS
from secure_fed import Study
from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.target_watch import TargetWatch
from secure_fed.runtime.coordinator_method import CoordinatorMethod
from secure_fed.simulation.simulation import Simulation
from secure_fed.storage import write_json
from secure_fed.study.keys.backbones import DINOV2, DINOV2_SIZE

METHODS = ("fedavg", "copa", "gala")
FROZEN = ("resnet18", DINOV2)
EVERY_CLASS, UNEVEN = "As it is", ("Three classes absent", "One class dominant")
# name -> its data sets, the targets' mixes of classes, and its networks
TABLES = {
    "blood": ((BLOOD,), (EVERY_CLASS,), FROZEN),
    "photographs": ((OFFICE, PACS), (EVERY_CLASS,), FROZEN),
    "uneven": ((OFFICE, PACS), UNEVEN, FROZEN),
    "blood-from-scratch": ((BLOOD,), (EVERY_CLASS,), ("cnn",)),
}


class Bench:
    """One network on one data set."""

    def __init__(self, network, domains, given):
        self.network, self.domains, self._out = network, domains, given.out
        # Each network's default size, but 96 for a ResNet on photographs, as in `fine_tuning.py`.
        pixels = {"cnn": 32, DINOV2: DINOV2_SIZE}.get(network, 224 if domains == BLOOD else 96)
        (folder := given.data / f"data-{pixels}").mkdir(parents=True, exist_ok=True)
        self._arrays = partial(studies.photograph_arrays, folder, pixels=pixels)
        self._in_use = nullcontext
        if network in FROZEN:
            stand_ins = StandIns(network, pixels, folder)
            self._arrays, self._in_use = stand_ins.arrays, stand_ins.in_use

    def scores(self, target, mix, method, run):
        """The accuracy and the balanced accuracy, in %."""
        y = self._arrays(target)["y"]
        rows = np.ones(len(y), bool) if mix == EVERY_CLASS else kept(y, mix, run)
        # Only GALA's sums depend on the target, so for the others one run serves every mix.
        found = self._result(target, mix if method == "gala" else EVERY_CLASS, method, run)
        called = np.array(found["called"][mix])
        right, y = called == y[rows], y[rows]
        return 100 * right.mean(), 100 * np.mean([right[y == each].mean() for each in set(y)])

    def _result(self, target, mix, method, run):
        name = f"{self.network}-{target}-{mix.split()[-1]}-{method}-{run}.json"
        if not (path := self._out / "runs" / name).exists():
            with tempfile.TemporaryDirectory() as folder:
                keys, y = self._study(target, mix, run, Path(folder))
                found = self._run(keys | {"method": method}, mix, y, Path(folder) / "run")
            write_json(path, found)
        return json.loads(path.read_text())

    def _study(self, target, mix, run, scratch):
        """With two sources, the larger laboratory is cut in two, and so is each style of PACS."""
        sources, sites = {name: self._arrays(name) for name in self.domains}, {}
        own = sources.pop(target)
        largest = max(sources, key=lambda name: len(sources[name]["y"]))
        for name, arrays in sources.items():
            order = np.random.default_rng(0).permutation(len(arrays["y"]))
            parts = 2 if target in PACS or (target in BLOOD and name == largest) else 1
            for number, hand in enumerate(np.array_split(order, parts)):
                np.savez(path := scratch / f"{name}-{number}.npz", **_taken(arrays, hand))
                sites[path.stem] = {"path": path, "rows": len(hand)}
        own = own if mix == EVERY_CLASS else _taken(own, kept(own["y"], mix, run))
        np.savez(scratch / "target.npz", **own)
        classes = [str(number) for number in np.unique(sources[largest]["y"])]
        keys = {
            "seed": run,
            "data": {"kind": "images", "classes": classes, "image_size": own["x"].shape[1]},
            "model": {"name": self.network},
            "sites": sites,
            "target": {"path": scratch / "target.npz"},
            "evaluation": {} if target in BLOOD else {"holdout": 0.0},
            "simulation": {"workers": 1},
        }
        return keys, torch.from_numpy(own["y"])

    def _run(self, keys, mix, y, folder):
        """The last model's predictions, and the figures of the last two rounds' models."""
        seen, notes, unadapted, adapt_head = [], TargetWatch.notes, {}, CoordinatorMethod.adapt_head

        def watched(watch):
            seen.append((watch._method, dict(watch._method.model), watch._rows))
            return notes(watch)

        def adapted(method, target):
            unadapted.update(method.model)
            return adapt_head(method, target)

        with (
            self._in_use(),
            patch.object(TargetWatch, "notes", watched),
            patch.object(CoordinatorMethod, "adapt_head", adapted),
        ):
            Simulation(Study(keys), folder).run(Monitor())
        rounds = json.loads((folder / "metrics.json").read_text())["rounds"]
        method, model, rows = seen[-1]
        called = {mix: unlabelled.predictions(method, model, rows)[1].argmax(1).tolist()}
        for other in UNEVEN if keys["method"] != "gala" and self.domains != BLOOD else ():
            own, method.model = rows[kept(y.numpy(), other, keys["seed"])], dict(unadapted or model)
            if unadapted:
                method.adapt_head(own)
            called[other] = unlabelled.predictions(method, method.model, own)[1].argmax(1).tolist()
        return {
            "network": self.network,
            "called": called,
            "adapted": rounds[-1]["notes"].get("adapted", False),
            "undone": sum("target_step_undone" in each["notes"] for each in rounds),
            "models": [unlabelled.figures_of(*unlabelled.predictions(*m), y) for m in seen[-2:]],
        }


def _taken(arrays, rows):
    return {key: value[rows] for key, value in arrays.items()}


def table(bench, targets, mix, methods, runs):
    print(f"\n{bench.network}; {mix.lower()}; accuracy / balanced accuracy\n")
    print(f"| | {' | '.join(targets)} | Mean | Widest spread over seeds |")
    print("|---" * (len(targets) + 3) + "|")
    for method in methods:
        scores = np.array(
            [[bench.scores(target, mix, method, run) for target in targets] for run in range(runs)]
        )
        cells = " | ".join(f"{a:.1f} / {b:.1f}" for a, b in (*scores.mean(0), scores.mean((0, 1))))
        print(f"| `{method}` | {cells} | {np.ptp(scores, axis=0).max():.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=[*TABLES, "criteria"])
    parser.add_argument("--runs", type=int, default=3)
    for name in ("network", "target", "method"):
        parser.add_argument(f"--{name}", action="append", help=f"only these {name}s")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out" / "shifts")
    parser.add_argument("--data", type=Path, help="for decoded images and features; else --out")
    given = parser.parse_args()
    given.data = given.data or given.out
    torch.set_num_threads(1)
    with cached_features(given.data / "features.sqlite"):
        for title in given.tables:
            if title == "criteria":
                unlabelled.tables([json.loads(p.read_text()) for p in given.out.glob("runs/*")])
                continue
            data_sets, mixes, networks = TABLES[title]
            for network, domains in product(networks, data_sets):
                targets = [name for name in domains if name in (given.target or domains)]
                if targets and network in (given.network or networks):
                    bench = Bench(network, domains, given)
                    for mix in mixes:
                        table(bench, targets, mix, given.method or METHODS, given.runs)


if __name__ == "__main__":
    main()
