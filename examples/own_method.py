"""Add FedProx (Li et al., 2020), run it on made-up tables, and audit the run.

Usage: python own_method.py OUT
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

from secure_fed import Study, methods, simulate


class FedProxOptions(methods.Options):
    mu: float = 0.1  # how strongly a site's model is held to the shared one


def steps(terms):
    meaning = "changes to the extractor and the head"
    return [methods.Step("update", meaning, terms.model_changes, releases=[terms.local_training])]


class FedProxSite(methods.SiteMethod):
    def update(self, given, memory):
        self.extractor.load(given.model)
        head = self.extractor.trainable(given.model["head"])
        shared = [p.detach().clone() for p in (*self.extractor.parameters(), head)]

        def proximal(parameters):
            gaps = (p - start for p, start in zip(parameters, shared, strict=True))
            return self.options.mu / 2 * sum(gap.square().sum() for gap in gaps)

        self.rows.fit("train", methods.Objective(self.extractor, head, penalty=proximal))
        return self.extractor.delta(given.model) | {"head": head.cpu() - given.model["head"]}


class FedProxCoordinator(methods.CoordinatorMethod):
    def script(self):
        return [self.update]

    def update(self, round_):
        if total := round_.secure_sum("update"):
            self.add_to_extractor(total)
            self.add("head", total.mean("head"))


FEDPROX = methods.Method(
    "fedprox",
    steps,
    FedProxSite,
    FedProxCoordinator,
    title="FedProx",
    options=FedProxOptions,
    replayed=True,  # the update follows from the totals alone, so each site checks it
)


def main(out):
    out.mkdir(parents=True)
    random, sites = np.random.default_rng(0), {}
    for shift, name in enumerate(["north", "east", "south"]):
        ill = random.integers(2, size=2000)
        table = np.column_stack([random.normal(45 + 20 * ill + 2 * shift, 8), ill])
        np.savetxt(out / f"{name}.csv", table, "%d", ",", header="age,ill", comments="")
        sites[name] = {"path": out / f"{name}.csv", "rows": 2000}
    columns = {"age": {"range": [18, 90]}}
    data = {"kind": "table", "label": "ill", "classes": ["0", "1"], "columns": columns}
    methods.register_method(FEDPROX)
    study = Study({"method": "fedprox", "rounds": 5, "data": data, "sites": sites})
    run = simulate(study.replace({"fedprox.mu": 0.05, "privacy.epsilon": 3}), out / "run")
    print(f"AUC {run.metrics['auc']:.2f} at ε = {run.metrics['epsilon']:.2f}", flush=True)
    subprocess.run([sys.executable, "-m", "secure_fed", "audit", run.path], check=True)  # noqa: S603


if __name__ == "__main__":
    main(Path(sys.argv[1]))
