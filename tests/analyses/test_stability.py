"""Sites replay the solver on other machines, so rounding must not change what it sends."""

import itertools

import msgspec
import numpy as np
import pandas as pd
import pytest

from benchmarks import unmasked
from secure_fed.analyses.inference import limbs
from secure_fed.analyses.inference.baseline import TimeBases
from secure_fed.analyses.inference.combinations import remainders
from secure_fed.analyses.inference.halves import floats
from secure_fed.clients.closeness import are_alike, first_difference
from tests.analyses.cohorts import WARDS, cohort, prepared

FACTORIAL = np.array([*itertools.product((0, 1), repeat=4)], float)


def shaken(values, rng):
    return values * (1 + 1e-13 * rng.normal(size=np.shape(values)))


@pytest.mark.parametrize(
    "more",
    [[], [[1, 0, 0, 0]], [[2, 0, 0, 0]], [[0.5, 0.5, 0, 0]], [[1, 1, 1, 1]], [[0, 0, 0, 0]]],
    ids=["tied", "copy", "double", "mean", "total", "constant"],
)
def test_the_remainders_of_a_balanced_design_do_not_hang_on_rounding(more):
    x = FACTORIAL @ np.array([*more, *np.eye(4), *more]).T
    covariances, rng = np.cov(x.T), np.random.default_rng(0)
    expected = floats(remainders(covariances))
    for _ in range(20):
        noise = 1e-13 * rng.normal(size=covariances.shape) * np.outer(*[x.std(0)] * 2)
        found = floats(remainders(covariances + noise + noise.T))
        assert first_difference(found, expected, 1e-9) is None


def test_a_remainder_is_the_residual_on_the_other_terms():
    x = np.random.default_rng(0).normal(size=(50, 4)) @ np.triu(np.ones((4, 4))) * [1, 1e6, 1, 1e-6]
    residual = x[:, 1] - x[:, [0, 2, 3]] @ np.linalg.lstsq(x[:, [0, 2, 3]], x[:, 1])[0]
    found = x @ remainders(x.T @ x)["directions"][:, 1]
    assert found == pytest.approx(residual / np.linalg.norm(residual), abs=1e-7)


def test_the_shared_shapes_of_a_hazard_are_orthogonal_and_have_fixed_signs():
    own, shared = TimeBases.of(prepared("cox", cohort("cox"))[0].data)
    both = np.column_stack([own, shared])
    assert both.T @ both == pytest.approx(4 * np.eye(4))
    assert (np.diag(shared[1:]) > 0).all()


def as_json(results):
    return msgspec.json.decode(msgspec.json.encode(results))


def balanced():
    """No term has any effect but the ward's, which is exactly 125,000."""
    cells = itertools.product(range(3), WARDS, (40, 60), (4000, 6000), (-1e6, 1e6))
    frame = pd.DataFrame([*cells] * 2, columns=["site", "ward", "age", "platelets", "y"])
    return frame.assign(y=frame.y + 125_000 * (frame.ward == "west"))


@pytest.mark.parametrize(
    ("family", "frame", "keys"),
    [
        ("gaussian", balanced(), {"sites": "ignored", "privacy.min_cell": 1}),
        ("gaussian", balanced(), {}),
        ("cox", cohort("cox"), {"curves": ["ward"]}),
    ],
)
def test_the_results_do_not_hang_on_rounding(family, frame, keys, monkeypatch):
    solver, rng = unmasked.coordinated(*prepared(family, frame, keys))[0], np.random.default_rng(0)
    expected = as_json(solver.results())
    exact = limbs.Fraction
    monkeypatch.setattr(limbs, "Fraction", lambda *ratio: exact(shaken(float(exact(*ratio)), rng)))
    for _ in range(3):
        assert are_alike(as_json(solver.results()), expected, 1e-6)
