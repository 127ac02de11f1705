"""Solve the sums of a fit with site intercepts for each site's own counts, blurred and not.

    python -m benchmarks.site_counts [--trials 100]

Three sites of about 200 patients have one 0/1 term. The attacker is a coordinator that follows the
protocol, and knows each site's size and the totals. It tries every way of dividing the treated
patients (linear model) or the events (logistic model) among the sites, and weighs each by every
sum that depends on that division alone: the Hessians, or the log-likelihoods without the term.
"""

import argparse
import logging
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from benchmarks import coefficient_coverage, unmasked
from secure_fed.analyses.inference import blur
from secure_fed.analyses.inference.diagnostic_site import log_likelihood_noise
from secure_fed.analyses.inference.limbs import join

SIZES = np.array([173, 211, 247])


class Outcome(NamedTuple):
    """One value of each for every trial."""

    solved: np.ndarray  # whether the best guess was right at every site
    candidates: np.ndarray  # how many divisions fit within two deviations of the noise


def joined(total):
    """The values of a `newton` sum that travel as limbs."""
    limbs = {name: values for name, values in total.items() if values.ndim > 1}
    return {name: join(values, len(SIZES)).astype(float) for name, values in limbs.items()}


def _divisions(total):
    first, second = (each.ravel() for each in np.indices(SIZES[:2] + 1))
    counts = np.stack([first, second, total - first - second], 1)
    return counts[(counts[:, 2] >= 0) & (counts[:, 2] <= SIZES[2])]


def _misfits(family, counts, solver):
    """Each division's squared error in the sums, in variances of their noise."""
    sums = solver.opened("newton")
    levels = [blur.COARSE if total["coarse"] else blur.FINE for total in sums]
    if family == "binomial":
        rest = SIZES - counts
        value = (xlogy(counts, counts / SIZES) + xlogy(rest, rest / SIZES)).sum(1)
        variance = len(SIZES) * levels[0].log_likelihood ** 2 + 1e-18
        last, gain = join(solver.opened("diagnostics")[0]["log_likelihoods"], len(SIZES))
        of_last = (
            log_likelihood_noise(solver.likelihood(solver.terms)) ** 2
            + (blur.FINE.matrix * float(gain)) ** 2
        )
        misfit = (value - joined(sums[0])["log_likelihood"]) ** 2 / variance
        return misfit + (value - float(last - gain)) ** 2 / of_last
    parts = counts * (1 - counts / SIZES)
    precisions = np.array([1 / (level.matrix**2 + 1e-24) for level in levels])
    mean = np.average([joined(total)["hessian"][0] for total in sums], weights=precisions)
    return (parts.sum(1) - mean) ** 2 * precisions.sum() / np.square(parts).sum(1).clip(min=1)


def attack(family, trials):
    data = coefficient_coverage.OUTCOMES[family] | {"columns": {"treated": {"range": [0, 1]}}}
    keys = {"glm.family": family, "privacy.min_cell": 1}
    plan, rng = unmasked.plan_for("glm", data, SIZES.tolist(), keys), np.random.default_rng(0)
    solved, candidates = [], []
    for _ in range(trials):
        treated = [(rng.random(size) < rng.uniform(0.2, 0.8)) * 1.0 for size in SIZES]
        y = [rng.logistic(rng.normal() + 0.5 * own) for own in treated]
        y = [(own > 0) * 1 for own in y] if family == "binomial" else y
        rows = [unmasked.rows_of({"treated": x}, own) for x, own in zip(treated, y, strict=True)]
        truth = np.array([own.sum() for own in (y if family == "binomial" else treated)])
        counts = _divisions(truth.sum())
        misfits = _misfits(family, counts, unmasked.coordinated(plan, rows)[0])
        solved.append((counts[misfits.argmin()] == truth).all())
        candidates.append((misfits <= misfits.min() + 4).sum())
    return Outcome(np.array(solved), np.array(candidates))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    trials = parser.parse_args().trials
    logging.disable(logging.WARNING)
    print("| Model | Sums | Solved | Divisions that fit, median |")
    for name in ("blurred", "exact"):
        for family in ("gaussian", "binomial"):
            solved, candidates = attack(family, trials)
            print(f"| {family} | {name} | {solved.sum()} of {trials} | {np.median(candidates):g} |")
        blur.FINE = blur.COARSE = blur.NO_BLUR


if __name__ == "__main__":
    main()
