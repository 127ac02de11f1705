"""Concordance on TCGA-BRCA's six regions, with FLamby's folds, against the same model pooled."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.coordinator.monitor import Monitor
from secure_fed.data.read import read
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.objective import Objective
from secure_fed.learning.scores import score_rows
from secure_fed.learning.trainer import SgdTrainer, TrainingJob
from secure_fed.simulation.simulation import Simulation
from secure_fed.study.study import parse_overrides

TCGA = Path(__file__).parents[2] / "shared/data/clinical/tcga_brca.csv"


def tcga_study(folder, source=TCGA):
    """Each region's training fold is a site, and all the test folds are the evaluation set."""
    table = pd.read_csv(source)
    files = np.where(
        table.pop("fold") == "test", "test", "region" + table.pop("region").astype(str)
    )
    for name, part in table.groupby(files):
        part.to_csv(folder / f"{name}.csv", index=False)
    draft_study(sorted(folder.glob("region*.csv")), None, "E", folder / "study.toml", time="T")
    keys = {"evaluation.holdout": 0.0, "evaluation.path": folder / "test.csv"}
    return Study.load(folder / "study.toml", keys)


def federated(study, out):
    Simulation(study, out).run(Monitor())
    return json.loads((out / "metrics.json").read_text())["concordance"]


def pooled(study, sites=1):
    """The same network, loss and epochs on all rows together, with batches of so many sites'."""
    plan = study.replace(
        {"training.batch_size": sites * study["training.batch_size"]}
    ).compiled.plan
    rows = Rows.join(read(site.path, plan.data, "required") for site in plan.sites.values())
    rows = rows.as_tensors()
    extractor, trainer = Extractor(plan), SgdTrainer(plan, "pooled", plan.seed)
    head = extractor.trainable(extractor.initial_head)
    for round_ in range(1, plan.rounds + 1):
        job = TrainingJob("train", round_, plan.training.epochs)
        trainer.fit(job, Objective(extractor, head), rows)
    test = read(plan.evaluation.path, plan.data, "required", "test").as_tensors()
    return score_rows(plan.data, extractor.probabilities(test.x, head), test.y).concordance


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=["model.name=mlp", "model.name=linear"])
    parser.add_argument("--data", type=Path, default=TCGA)
    parser.add_argument("--seeds", type=int, default=2)
    given = parser.parse_args()
    print("| FedAvg with | Federated | Pooled, in as many steps | Pooled, in the same batches |")
    with tempfile.TemporaryDirectory() as name:
        study = tcga_study(Path(name), given.data)
        for number, variant in enumerate(given.variants):
            keys, found = parse_overrides(variant.split()), []
            for seed in range(given.seeds):
                own = study.replace(keys | {"seed": seed})
                ours = federated(own, Path(name) / f"{number}-{seed}")
                found.append((ours, pooled(own, len(own["sites"])), pooled(own)))
            print(f"| `{variant}` |", *(f"{mean:.3f} |" for mean in np.mean(found, 0)), flush=True)


if __name__ == "__main__":
    main()
