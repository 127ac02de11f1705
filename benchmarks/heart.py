"""AUC on four hospitals, each the unlabelled target in turn, against pooled logistic regression."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks.studies import HOSPITALS, heart_study
from secure_fed import simulate
from secure_fed.data.read import read
from secure_fed.data.rows import Rows
from secure_fed.study.study import parse_overrides


def pooled_auc(study):
    settings = study.compiled.plan
    pooled = Rows.join(read(s.path, settings.data, "required") for s in settings.sites.values())
    target = read(settings.target.path, settings.data, "required")
    model = LogisticRegression(max_iter=1000).fit(pooled.x, pooled.y)
    return roc_auc_score(target.y, model.decision_function(target.x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", default="fedavg,copa-dg,copa,gala")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        studies = {target: heart_study(folder / target, target) for target in HOSPITALS}
        baseline = np.array([pooled_auc(study) for study in studies.values()])
        print("| |", " | ".join(HOSPITALS), "| Mean | Lowest seed | Against pooled |")
        print("|---" * (len(HOSPITALS) + 4) + "|")
        print_row("Pooled logistic regression", baseline[None], baseline)
        for method in arguments.methods.split(","):
            aucs = np.zeros((arguments.seeds, len(studies)))
            for (seed, column), _ in np.ndenumerate(aucs):
                keys = parse_overrides(arguments.set) | {"method": method, "seed": seed}
                study = studies[HOSPITALS[column]].replace(keys)
                run = simulate(study, folder / f"{method}-{seed}-{column}", progress=False)
                aucs[seed, column] = run.metrics["auc"]
            print_row(f"`{method}`", aucs, baseline)


def print_row(name, aucs, baseline):
    figures = [*aucs.mean(0), aucs.mean(), aucs.mean(1).min()]
    cells = [name, *(f"{value:.3f}" for value in figures), f"{aucs.mean() / baseline.mean():.2f}×"]
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
