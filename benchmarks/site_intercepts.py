"""Solve the sums of a fit with random intercepts for each site's own mean outcome.

    python -m benchmarks.site_intercepts [--trials 12] [--sites 3 4 5 6]

The attacker is a coordinator that follows the protocol, under the conditions that suit it best: a
linear model, a term with the same mean at every site, and sites of unequal sizes that it knows
exactly. It fits the sites' means to the total outcome and to the derivatives in every sum.
"""

import argparse
import logging

import numpy as np
from scipy.optimize import least_squares

from benchmarks import coefficient_coverage, unmasked
from secure_fed.analyses.inference import blur, variances
from secure_fed.analyses.inference.limbs import join

DEVIATION = 0.4  # between the sites' means; that of the residuals is 1
CLOSE = 0.1  # of that deviation
STARTS = 20


def _equations(sums, sizes):
    """A function from the sites' means to the sums' errors, in deviations of their noise."""
    sites = len(sizes)
    at = np.array([[total["intercepts"][0]] for total in sums])
    between, within = np.array([total["variances"] for total in sums]).T[..., None]
    w = 1 / (between + within / sizes)
    own = [join(total["variance_derivatives"], sites)[0].astype(float) for total in sums]
    first = [float(join(total["gradient"], sites)[0]) for total in sums]
    seen = np.array([first, *np.transpose(own)[[0, 2, 4]]])
    by = np.array([(blur.COARSE if total["coarse"] else blur.MIXED).gradient for total in sums])
    noises = 1e-9 + np.array(
        [
            by * np.sqrt(w.sum(1)),
            by * np.sqrt((w**2).sum(1) / 2),
            variances.IN_INFORMATION * np.sqrt((w**4).sum(1)) / 2,
            variances.IN_CROSSED * np.sqrt((w**3).sum(1) / 2),
        ]
    )

    def errors(means):
        g = w * (means - at)
        expected = np.array([g, (g**2 - w) / 2, w * g**2 - w**2 / 2, w * g]).sum(2)
        return ((expected - seen) / noises).ravel()

    return errors


def _guess(sums, sizes, mean, rng):
    errors = _equations(sums, sizes)

    def misfits(means):
        total = 1e4 * (np.average(means, weights=sizes) - mean)
        return np.concatenate([errors(means), [total], (means - mean) / DEVIATION])

    starts = mean + DEVIATION * rng.normal(size=(STARTS, len(sizes)))
    fits = (least_squares(misfits, start, method="lm", max_nfev=400) for start in starts)
    return min(fits, key=lambda fit: fit.cost).x


def attack(sites, trials):
    """Each trial's errors in the sites' means, in deviations: the attack's, and the total's."""
    data = coefficient_coverage.OUTCOMES["gaussian"] | {"columns": {"x": {"range": [-4, 4]}}}
    keys = {"glm.family": "gaussian", "glm.sites": "random", "privacy.min_cell": 1}
    rng, found = np.random.default_rng(sites), []
    for _ in range(trials):
        sizes = rng.integers(40, 400, sites)
        x = [(own := rng.normal(size=size)) - own.mean() for size in sizes]
        y = [rng.normal(DEVIATION * rng.normal() + 0.3 * own) for own in x]
        rows = [unmasked.rows_of({"x": own}, of) for own, of in zip(x, y, strict=True)]
        plan = unmasked.plan_for("glm", data, sizes.tolist(), keys)
        sums = unmasked.coordinated(plan, rows)[0].opened("newton")
        truth, mean = np.array([own.mean() for own in y]), np.concatenate(y).mean()
        found.append([_guess(sums, sizes, mean, rng) - truth, mean - truth])
    return np.abs(np.swapaxes(found, 0, 1)) / DEVIATION


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--sites", type=int, nargs="+", default=[3, 4, 5, 6])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Sites | All solved | Median error | Median error of the overall mean |")
    for sites in arguments.sites:
        errors, plain = attack(sites, arguments.trials)
        solved = f"{(errors < CLOSE).all(1).sum()} of {arguments.trials}"
        print(
            f"| {sites} | {solved} | {np.median(errors):.2f} | {np.median(plain):.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
