"""Measure the frozen encoders: their speed, their accuracy in bfloat16, and a node's second study.

    python -m benchmarks.encoders speed [--network dinov2-small] [--rows 32] [--passes 5]
    python -m benchmarks.encoders accuracy [--network dinov2-small] [--rows 300]
    python -m benchmarks.encoders node [--rows 300]

The baseline is `precision = "full"`, which is the plain network in float32. `accuracy` forces
bfloat16, which a CPU without it emulates slowly. All three need the real data and the weights.
"""

import argparse
import contextlib
import csv
import io
import logging
import os
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

from benchmarks import studies
from benchmarks.standing import SITES, LocalConsortium
from secure_fed import Study
from secure_fed.consortium.studies import propose
from secure_fed.data.read import read
from secure_fed.learning import encoded_rows
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.feature_store import FEATURES_FILE
from secure_fed.learning.fused.fronts import fused_type
from secure_fed.meter import showing_meters
from secure_fed.privacy.extractor import PrivateExtractor

NETWORKS = ("dinov2-small", "resnet18", "resnet50", "e5-small")
FOLDS = 5


def sample(network, rows, folder, domain="art_painting"):
    """Write a random sample of PACS or of the reviews. Return its path and its `[data]`."""
    draw, path = random.Random(0), folder / f"{domain}-{network}"
    if network == "e5-small":
        with (studies.DATA / "reviews" / "kitchen.csv").open(newline="", encoding="utf-8") as file:
            head, *table = csv.reader(file)
        with (path := path.with_suffix(".csv")).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([head, *draw.sample(table, rows)])
        classes = sorted({row[head.index("sentiment")] for row in table})
        return path, {"kind": "text", "text": "text", "label": "sentiment", "classes": classes}
    whole = studies.photographs(folder, domain)[1]
    for image in draw.sample(sorted(whole.glob("*/*")), rows):
        (path / image.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(image, path / image.parent.name)
    return path, {"kind": "images", "classes": sorted(each.name for each in whole.iterdir())}


def study_of(network, data, rows, **keys):
    sites = {name: {"rows": rows, "data": "heart"} for name in SITES}
    return Study({"data": data, "sites": sites, "model": {"name": network}, "device": "cpu"} | keys)


def seconds(work, *given):
    """CPU time, which other work on the machine disturbs less than it does the clock's."""
    started = time.process_time()
    work(*given)
    return time.process_time() - started


def speed(given, folder):
    encoded_rows.MOST_BYTES = 0  # or a second pass over the same texts would encode nothing
    print(
        "| Network | DP | Default type | Plain, rows/s | Default, rows/s | Ratio | With reading |"
    )
    print("|---" * 7 + "|")
    for network in given.network or NETWORKS:
        path, data = sample(network, count := given.rows or 32, folder)
        study = study_of(network, data, count)
        plans = study.replace({"precision": "full"}).compiled.plan, study.compiled.plan
        x = read(path, plans[0].data, "required").as_tensors().x
        kind = str(fused_type(plans[1], torch.device("cpu")) or "plain").removeprefix("torch.")
        for dp, make in (("no", Extractor), ("yes", PrivateExtractor)):
            both, times = [make(plan) for plan in plans], []
            for extractor in both:
                extractor.prepare(x[:8])
            for _ in range(given.passes):  # in turn, so that a busy spell slows both
                reading = seconds(read, path, plans[0].data, "required")
                times.append([reading, *(seconds(extractor.prepare, x) for extractor in both)])
            reading, plain, default = np.array(times).T
            rates = " | ".join(f"{count / statistics.median(t):.1f}" for t in (plain, default))
            alone, whole = (statistics.median((plain + r) / (default + r)) for r in (0, reading))
            line = f"| `{network}` | {dp} | {kind} | {rates} | {alone:.2f}× | {whole:.2f}× |"
            print(line, flush=True)


def probed(trained_on, scored_on, y):
    """Each row's class, from a linear probe that was fitted on the other folds."""
    called = np.empty_like(y)
    for train, test in StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(y, y):
        probe = LogisticRegression(max_iter=1000).fit(trained_on[train], y[train])
        called[test] = probe.predict(scored_on[test])
    return called


def accuracy(given, folder):
    print(
        "| Network | Mean cosine | Least cosine | float32 | bfloat16 | Trained on bfloat16, and "
        "used in float32 | Rows with the same class in both types |\n" + "|---" * 7 + "|"
    )
    for network in given.network or NETWORKS:
        path, data = sample(network, count := given.rows or 300, folder)
        plans = [
            study_of(network, data, count, precision=p).compiled.plan for p in ("full", "mixed")
        ]
        rows, extractors = read(path, plans[0].data, "required").as_tensors(), map(Extractor, plans)
        full, half = (each.features(each.prepare(rows.x)) for each in extractors)
        cosines, y = F.cosine_similarity(full, half), rows.y.numpy()
        pairs = (full, full), (half, half), (half, full)
        called = [probed(first.numpy(), second.numpy(), y) for first, second in pairs]
        shares = *((each == y).mean() for each in called), (called[1] == called[2]).mean()
        cells = " | ".join(f"{100 * share:.1f}" for share in shares)
        print(f"| `{network}` | {cosines.mean():.4f} | {cosines.min():.4f} | {cells} |", flush=True)


def node(given, folder):
    """Run DP studies on three nodes, of which each has one style of PACS."""
    network, count = (given.network or NETWORKS)[0], given.rows or 300
    group, times = LocalConsortium(folder / "consortium"), []
    for site, domain in zip(SITES, studies.PACS, strict=True):
        path, data = sample(network, count, folder, domain)
        group.configure(site, datasets={"heart": {"path": str(path)}}, rules=[])
    later = {"privacy": {"epsilon": 3}, "evaluation": {"holdout": 0.3}, "seed": 1}
    with group.start():
        for keys in ({"privacy": {"epsilon": 2}}, later):
            analyst, study = group.analyst(), study_of(network, data, count, **keys)
            with contextlib.redirect_stdout(io.StringIO()):
                proposal = analyst.submit(propose(study, analyst.consortium, None, again=False), 1)
            for site in SITES:
                group.reach(site, proposal, "waiting")
            started = time.monotonic()
            group.approve(proposal)
            group.finish(proposal)
            times.append(time.monotonic() - started)
    size = (group.folder / SITES[0] / "state" / FEATURES_FILE).stat().st_size
    print(f"From approval to every site's report: first {times[0]:.1f} s, second {times[1]:.1f} s")
    print(f"The second is {times[0] / times[1]:.1f}× as fast. A node keeps {size / 1e6:.2f} MB.")


def main():
    parts = {each.__name__: each for each in (speed, accuracy, node)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--network", action="append", choices=NETWORKS, help="only these")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--passes", type=int, default=5, help="of `speed`, which gives medians")
    given = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the nodes too
    logging.getLogger("secure_fed").setLevel(logging.ERROR)  # it warns of emulation
    with tempfile.TemporaryDirectory() as folder, showing_meters(False):
        parts[given.part](given, Path(folder))


if __name__ == "__main__":
    main()
