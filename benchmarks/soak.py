"""Kill parties of a deployment at random moments, and check every sum and every ledger."""

import argparse
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.parties import Deployment
from benchmarks.studies import made_up_study
from secure_fed.app.status.reading import read_status
from secure_fed.clients.site import Site
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.transport.link import Link


def witness(folder):
    """Runs inside each party: saves what a site puts into a sum, and what the sum opens to."""
    compute, conduct = Site._compute, Link.conduct

    def save(position, party, **arrays):
        path = folder / f"{position.round}-{position.step}-{party}"
        np.savez(path.with_suffix(".part.npz"), **arrays)
        path.with_suffix(".part.npz").rename(path.with_suffix(".npz"))

    def witnessed_compute(self, planned, *shown):
        contribution = compute(self, planned, *shown)
        save(planned.spec.position, self._name, words=contribution.words())
        return contribution

    def witnessed_conduct(self, running):
        total, machine = conduct(self, running), running.machine
        layout = machine.spec.layout
        parts = zip(total.values.values(), layout.scales, strict=True)
        words = np.concatenate([np.rint(value * scale).ravel() for value, scale in parts])
        save(machine.spec.position, COORDINATOR, words=words, survivors=total.survivors)
        return total

    Site._compute, Link.conduct = witnessed_compute, witnessed_conduct


def check_sums(folder):
    """How many sums opened, and how many of them are not their survivors' exact sum."""
    totals, wrong = list(folder.glob(f"*-{COORDINATOR}.npz")), 0
    for path in totals:
        total = np.load(path)
        parts = (path.with_name(path.name.replace(COORDINATOR, s)) for s in total["survivors"])
        true = sum(np.load(part)["words"].view(np.int32).astype(np.int64) for part in parts)
        wrong += not np.array_equal(true, total["words"])
    return len(totals), wrong


def soak(folder, method, backend, threshold, epsilon, kills, gap, rng):
    keys = {"method": method, "rounds": 25, "aggregation.backend": backend}
    keys |= {"aggregation.threshold": threshold}
    keys |= {"evaluation.holdout": 0.2, "deployment.reconnect_seconds": 5}
    keys |= {"privacy.epsilon": epsilon} if epsilon else {}
    deployment = Deployment(made_up_study(folder, sites=5), keys)
    (folder / "seen").mkdir()
    deployment.hooks = dict.fromkeys(deployment.parties, partial(witness, folder / "seen"))
    done, due, stops = 0, time.monotonic() + 3, 0

    def tick():
        nonlocal done, due, stops
        if deployment.processes[COORDINATOR].exitcode == 2 and stops < 20:
            stops += 1  # three rounds in a row were spoilt, and the run waits to be resumed
            deployment.start(COORDINATOR)
        victim = deployment.processes[rng.choice(deployment.parties)]
        if done < kills and time.monotonic() > due and victim.is_alive():
            victim.kill()
            done, due = done + 1, time.monotonic() + rng.expovariate(1 / gap)

    statuses = deployment.run(600, tick)
    opened, wrong = check_sums(folder / "seen")
    faults = deployment.faults() + [f"{p} ended with {s}" for p, s in statuses.items() if s]
    status = read_status(deployment.out(COORDINATOR))
    if threshold == len(deployment.sites) and status.sums_failed:
        faults.append(f"{status.sums_failed} sums never opened")
    entries = sum(len(deployment.entries(site)) for site in deployment.sites)
    print(
        f"{method}, {backend}: {done} kills "
        f"({deployment.restarts[COORDINATOR]} of the coordinator), "
        f"{opened} sums opened, {wrong} wrong, {status.attempts_repeated} attempts repeated, "
        f"{entries} ledger entries, faults: {faults or 'none'}",
        flush=True,
    )
    return done, wrong + len(faults) + (opened == 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--backend", default="masked")
    parser.add_argument(
        "--threshold", type=int, default=5, help="of 5; below 5, no sum is repeated"
    )
    parser.add_argument("--epsilon", type=float, help="run under DP")
    parser.add_argument("--gap", type=float, default=0.8, help="mean seconds between kills")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, left, failures, runs = random.Random(arguments.seed), arguments.kills, 0, 0
    while left:
        with tempfile.TemporaryDirectory() as folder:
            method = ("copa", "gala")[runs % 2]
            done, failed = soak(
                Path(folder),
                method,
                arguments.backend,
                arguments.threshold,
                arguments.epsilon,
                left,
                arguments.gap,
                rng,
            )
        left, failures, runs = left - done, failures + failed, runs + 1
    print(f"{arguments.kills} kills over {runs} runs: {failures} failures")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
