"""Amazon reviews of four kinds of product, each kind the unlabelled target in turn.

Each study is what `init` drafts when the target's file has no labels, so the sites hold out a
fifth of their rows. The target's labels only score the last model. Finished runs are kept, and so
are the texts' features, which are computed once in bfloat16.
"""

import argparse
import csv
import json
import logging
import sqlite3
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import studies
from benchmarks.feature_cache import cached_features
from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.coordinator.monitor import Monitor
from secure_fed.data.tokens import Tokeniser
from secure_fed.simulation.simulation import Simulation
from secure_fed.storage import write_json

DOMAINS = ("books", "dvd", "electronics", "kitchen")
ROWS = {"No DP": None, "ε = 3": 3, "ε = 1": 1}  # and the ε that `init` is given
LORA_TEXTS = 16  # at each site: the bytes of a round do not depend on their number


def rewritten(domain, path, columns, rows=None):
    with (studies.DATA / "reviews" / f"{domain}.csv").open(newline="", encoding="utf-8") as file:
        table = list(csv.DictReader(file))[:rows]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *([row[c] for c in columns] for row in table)])
    return path


@cache
def study_of(target, epsilon, out):
    folder = out / "studies"
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: studies.DATA / "reviews" / f"{name}.csv" for name in DOMAINS}
    labelled, unlabelled = files.pop(target), rewritten(target, folder / f"{target}.csv", ["text"])
    path = folder / f"{target}-{epsilon}.toml"
    options = {"text": "text", "epsilon": epsilon, "force": True}
    draft_study([*files.values()], unlabelled, "sentiment", path, **options)
    return Study.load(path, {"evaluation.path": labelled, "precision": "mixed"})


def scores_of(study):
    with tempfile.TemporaryDirectory() as folder:
        Simulation(study, Path(folder, "run")).run(Monitor())
        return json.loads(Path(folder, "run/metrics.json").read_text())


def result(row, target, run, out):
    if not (path := out / "runs" / f"{row}-{target}-{run}.json").exists():
        metrics = scores_of(study_of(target, ROWS[row], out).replace({"seed": run}))
        write_json(path, {key: metrics[key] for key in ("method", "accuracy")})
    return json.loads(path.read_text())


def tokenising_once():
    rows, kept = Tokeniser.rows, {}

    def remembered(tokeniser, texts):
        if (key := tuple(texts)) not in kept:
            kept[key] = rows(tokeniser, texts)
        return kept[key]

    return patch.object(Tokeniser, "rows", remembered)


def lora_bytes(method):
    """The bytes that a site's ledger records in round 1, and those of the trainable values."""
    with tempfile.TemporaryDirectory() as name:
        folder, columns = Path(name), ["text", "sentiment"]
        target, *sites = (rewritten(d, folder / f"{d}.csv", columns, LORA_TEXTS) for d in DOMAINS)
        draft_study(sites, target, "sentiment", folder / "study.toml", text="text")
        keys = {"method": method, "rounds": 1, "model.lora_rank": 8, "data.max_tokens": 16}
        study = Study.load(folder / "study.toml", keys)
        Simulation(study, folder / "run").run(Monitor())
        with closing(sqlite3.connect(folder / "run/sites/dvd/ledger.sqlite")) as ledger:
            query = "SELECT sum(size) FROM entries WHERE round = 1 AND sender = 'dvd'"
            (sent,) = ledger.execute(query).fetchone()
    return sent, 4 * sum(each.size for each in study.compiled.plan.model_changes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=DOMAINS, help="only these")
    parser.add_argument("--row", action="append", choices=ROWS, help="only these")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--lora", action="store_true", help="measure LoRA's uploads instead")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out" / "reviews")
    given = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("secure_fed").setLevel(logging.ERROR)  # each run counts the texts it cuts
    if given.lora:
        print(
            "| Method | Bytes up in a round | Trainable values, in bytes | Ratio |\n"
            + "|---" * 4
            + "|"
        )
        for method in ("copa", "gala"):
            sent, trainable = lora_bytes(method)
            print(f"| `{method}` | {sent:,} | {trainable:,} | {sent / trainable:.3f} |", flush=True)
        return
    targets = given.target or DOMAINS
    print(
        f"| Study | Method | {' | '.join(targets)} | Mean |\n" + "|---" * (len(targets) + 3) + "|"
    )
    with cached_features(given.out / "features.sqlite"), tokenising_once():
        for row in given.row or ROWS:
            runs = [[result(row, t, n, given.out) for n in range(given.runs)] for t in targets]
            means = 100 * np.array([[run["accuracy"] for run in own] for own in runs]).mean(1)
            methods = ", ".join(sorted({f"`{run['method']}`" for own in runs for run in own}))
            cells = " | ".join(f"{value:.1f}" for value in (*means, means.mean()))
            print(f"| {row} | {methods} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
