"""What `init --epsilon` drafts, run through masked sums. Finished runs are kept, so it resumes."""

import argparse
import json
import math
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks import studies
from benchmarks.feature_cache import cached_features
from benchmarks.studies import DIGITS, HOSPITALS, OFFICE, PACS
from secure_fed.coordinator.monitor import Monitor
from secure_fed.simulation.simulation import Simulation
from secure_fed.storage import write_json
from secure_fed.study.keys.backbones import DINOV2_SIZE

NO_DP = math.inf
OTHER_DIGITS = ("optdigits", "semeion", "mfeat")
BUDGETS = (0.3, 1, 3, NO_DP)


@dataclass(frozen=True)
class Row:
    """With no DP, the study is the one drafted for ε = 3."""

    epsilon: float
    keys: dict = field(default_factory=dict)
    sites: int | None = None  # to deal the sources' rows to
    mix: str | None = None  # of the target's classes
    runs: int = 3


def curve(thrice, budgets=BUDGETS):
    """Three runs at the budgets in `thrice`, and one at the others."""
    names = {epsilon: "No DP" if epsilon == NO_DP else f"ε = {epsilon:g}" for epsilon in budgets}
    return {name: Row(e, runs=3 if e in thrice else 1) for e, name in names.items()}


def methods(epsilon, runs):
    names = ("centroids", "fedsgd", "copa", "gala", "fedavg")
    return {f"`{name}`": Row(epsilon, {"method": name}, runs=runs) for name in names}


def mixes(epsilon, runs):
    names = "Three classes absent", "One class dominant"
    return {mix: Row(epsilon, mix=mix, runs=runs) for mix in names}


CENTROIDS = {"method": "centroids"}
SIXTEEN = {
    "Shared noise": Row(0.3, {"privacy.noise": "shared"}, sites=16),
    "Own noise": Row(0.3, sites=16, runs=1),
}
TABLES = {
    "digits": (DIGITS, curve(thrice=(1, 3))),
    "office": (OFFICE, curve(thrice=(0.3, 1))),
    "office-16": (OFFICE, SIXTEEN),
    "digits-methods": (("mnistm", "usps"), methods(3, runs=1)),
    "office-methods": (OFFICE, methods(1, runs=3)),
    "digits-uneven": (DIGITS, mixes(3, runs=1)),
    "office-uneven": (OFFICE, mixes(1, runs=3)),
    "other-digits": (OTHER_DIGITS, curve((), [1])),
    "pacs": (PACS, curve((1,), [1, NO_DP])),
    "heart": (HOSPITALS, curve(thrice=(0.3, 1, 3)) | {"`centroids`, ε = 1": Row(1, CENTROIDS)}),
}


def kept(labels, mix, run):
    """Which of a target's rows stay. Each run draws its own classes, the same for every part."""
    rng = np.random.default_rng(run)
    classes = rng.permutation(np.unique(labels))
    if mix == "Three classes absent":
        return ~np.isin(labels, classes[:3])
    return (labels == classes[0]) | (rng.random(len(labels)) < 0.05)


def arrays_of(name, data):
    """A domain, as an `.npz` holds it."""
    if name not in (*OFFICE, *PACS):
        return studies.digit_set(name, 2000)
    return studies.photograph_arrays(data, name, DINOV2_SIZE)


def study_of(row, target, run, data, scratch):
    epsilon = 3 if row.epsilon == NO_DP else row.epsilon
    if target in HOSPITALS:
        return studies.heart_study(scratch, target, epsilon)
    domains = OFFICE if target in OFFICE else PACS if target in PACS else DIGITS
    sites = {name: arrays_of(name, data) for name in domains if name != target}
    own = arrays_of(target, data)
    if target in PACS:  # a study needs three sites, so each of the two styles is cut in two
        sites = {
            f"{name}-{half}": {key: value[half::2] for key, value in arrays.items()}
            for name, arrays in sites.items()
            for half in (0, 1)
        }
    if row.sites:
        pool = {key: np.concatenate([site[key] for site in sites.values()]) for key in "xy"}
        order = np.random.default_rng(run).permutation(len(pool["y"]))
        hands = enumerate(np.array_split(order, row.sites))
        sites = {f"site{n:02}": {key: pool[key][hand] for key in pool} for n, hand in hands}
    if row.mix:
        own = {key: value[kept(own["y" + key[1:]], row.mix, run)] for key, value in own.items()}
    for name, arrays in (sites | {target: own}).items():
        np.savez(scratch / f"{name}.npz", **arrays)
    paths = [scratch / f"{name}.npz" for name in sites]
    return studies.drafted(scratch, paths, scratch / f"{target}.npz", epsilon=epsilon)


def result(row, target, run, out):
    """The score in % before and after adaptation: the AUC for a table, and else the accuracy."""
    name = [target, row.epsilon, *row.keys.values(), row.sites, row.mix, run]
    path = out / "runs" / ("-".join(str(part) for part in name if part is not None) + ".json")
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            scratch, started = Path(folder), time.process_time()
            study = study_of(row, target, run, out / "data", scratch)
            study = study.replace(row.keys | {"privacy.epsilon": row.epsilon, "seed": run})
            Simulation(study, scratch / "run").run(Monitor())
            metrics = json.loads((scratch / "run/metrics.json").read_text())
        after = metrics["auc" if target in HOSPITALS else "accuracy"]
        before = metrics["rounds"][-1]["notes"].get("accuracy_before_adaptation", after)
        found = {"method": metrics["method"], "before": 100 * before, "after": 100 * after}
        write_json(path, found | {"cpu_seconds": time.process_time() - started})
    return json.loads(path.read_text())


def table(targets, rows, out):
    """Prints it. Returns each row's mean scores, before and after adaptation."""
    print(f"| | Method | Runs | {' | '.join(targets)} | Mean | Before adaptation | Least gain |")
    print("|---" * (len(targets) + 6) + "|")
    means = {}
    for name, row in rows.items():
        runs = [[result(row, target, run, out) for target in targets] for run in range(row.runs)]
        before, after = (
            np.array([[r[k] for r in run] for run in runs]) for k in ("before", "after")
        )
        used = ", ".join(sorted({f"`{each['method']}`" for run in runs for each in run}))
        scores = " | ".join(f"{v:.1f}" for v in (*after.mean(0), after.mean(), before.mean()))
        print(
            f"| {name} | {used} | {row.runs} | {scores} | {(after - before).min():+.1f} |",
            flush=True,
        )
        means[name] = before.mean(), after.mean()
    return means


def plot(curves):
    figure = Figure((4.2 * len(curves), 3.2), layout="constrained")
    for axes, (title, means) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        before, after = np.transpose(list(means.values()))
        axes.plot(after, "o-", label="Adapted to the target")
        axes.plot(before, "s--", color="grey", label="Before adaptation")
        axes.set_xticks(range(len(BUDGETS)), ["no DP" if e == NO_DP else e for e in BUDGETS])
        axes.set(title=title, xlabel="ε", ylabel="Accuracy on the target, %")
        axes.grid(axis="y", alpha=0.3)
        axes.legend(frameon=False, loc="lower right")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--target", action="append", help="only these targets")
    parser.add_argument("--row", action="append", help="only the rows whose names hold these")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out" / "dp-recipes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    means = {}
    with cached_features(arguments.out / "features.sqlite"):
        for title in arguments.tables:
            targets, rows = TABLES[title]
            targets = [name for name in targets if name in (arguments.target or targets)]
            wanted = arguments.row or [""]
            rows = {name: row for name, row in rows.items() if any(w in name for w in wanted)}
            print(f"\n{title}\n")
            means[title] = table(targets, rows, arguments.out)
    if not arguments.row and {"digits", "office"} <= means.keys():
        curves = {"Digits, hog": means["digits"], "Office-Caltech10, dinov2-small": means["office"]}
        plot(curves).savefig(arguments.out / "dp-recipes.png", dpi=110)


if __name__ == "__main__":
    main()
