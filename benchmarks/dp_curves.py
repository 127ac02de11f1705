"""Accuracy against ε: AUC on the four hospitals, or accuracy on mnistm. It resumes."""

import argparse
import math
import shutil
from pathlib import Path

import numpy as np

from benchmarks.studies import HOSPITALS, digits_study, heart_study
from secure_fed import sweep
from secure_fed.app.sweeps.results import Series, budget_name, curve, summarise
from secure_fed.reports.plots import plotting

OUT = Path(__file__).parent / "out"
BUDGETS = (1, 3, 8, math.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["heart", "digits"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", default="copa,gala")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    heart, folder = arguments.data == "heart", OUT / f"dp-{arguments.data}"
    options = {"epsilon": BUDGETS, "seeds": arguments.seeds, "workers": arguments.workers}
    shutil.rmtree(folder / "studies", ignore_errors=True)
    by_target = []
    for target in HOSPITALS if heart else ["mnistm"]:
        study = (heart_study if heart else digits_study)(folder / "studies" / target, target)
        rows = sweep(study, folder / target, methods=arguments.methods.split(","), **options)
        by_target.append(summarise(rows, "auc" if heart else "accuracy"))
    scores = {  # for each seed, the mean over the targets
        method: {e: list(np.mean([found[method][e] for found in by_target], 0)) for e in BUDGETS}
        for method in by_target[0]
    }
    print("| |", " | ".join(f"ε = {budget_name(e)}" for e in BUDGETS), "|\n" + "|---" * 5 + "|")
    for (method, _), by_budget in scores.items():
        means = {e: (np.mean(by_budget[e]), np.mean(scores[Series("fedavg")][e])) for e in BUDGETS}
        ratio = "" if method == "fedavg" else " ({:.2f}×)"
        cells = (f"{own:.3f}" + ratio.format(own / baseline) for own, baseline in means.values())
        print(f"| `{method}` |", " | ".join(cells), "|")
    with plotting():
        curve(scores, "Mean AUC" if heart else "Accuracy").savefig(
            folder.with_suffix(".png"), dpi=110
        )


if __name__ == "__main__":
    main()
