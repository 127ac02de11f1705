"""No exact sum of Table 1 or of the curves, nor a difference of them, isolates patients or sites.

Each test lists the set of patients behind every count that the coordinator opened. Any set that
those determine by subtraction must be empty, or have 10 patients from three sites.
"""

import numpy as np
import pytest

from benchmarks import unmasked
from secure_fed import InputError
from secure_fed.analyses.cox.times import curve_times
from secure_fed.analyses.statistics.cells import CellLayout
from secure_fed.analyses.statistics.scale import leaves_of, value_of
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.plan.bins import fullness_test, votes
from tests.analyses.cohorts import WARDS, cohort, prepared
from tests.analyses.test_statistics import statistics

ATTIC = {"ward": {"categories": [*WARDS, "attic"]}}


def failing_pieces(frame, counted, candidates):
    """How many of the candidate sets both follow from the counted ones and are too small."""
    _, sizes, basis = np.linalg.svd(np.array(counted, float), full_matrices=False)
    basis = basis[sizes > 1e-8]
    small = [c for c in candidates if c.any() and (c.sum() < 10 or frame.site[c].nunique() < 3)]
    return sum(np.allclose(basis.T @ (basis @ each), each) for each in small)


def stretches(places, sets):
    """The patients of each set, in each run of up to 30 neighbouring places."""
    ends = [*np.unique(places[~np.isnan(places)]), np.inf]
    runs = [(places >= a) & (places < b) for n, a in enumerate(ends) for b in ends[n + 1 : n + 31]]
    return [run & each for run in runs for each in sets]


def untidy(seed):
    rng, frame = np.random.default_rng(seed), cohort("cox", 400, seed, sites=4)
    frame.loc[rng.choice(400, 4), "ward"] = "attic"
    frame.loc[(frame.ward == "north") & (frame.site > 1) & (seed % 2 > 0), "ward"] = "east"
    frame.loc[rng.choice(400, 40), "age"] = np.nan
    return frame


def small_pieces_of_table_1(frame, min_cell):
    plan, rows = prepared("cox", frame, {"privacy.min_cell": min_cell}, ATTIC, "statistics")
    solver, layout = unmasked.coordinated(plan, rows)[0], CellLayout(Variables(plan.data))
    groups = [np.ones(len(frame), bool), (frame.y == 0).to_numpy(), (frame.y == 1).to_numpy()]
    wards = [(frame.ward == ward).to_numpy() for ward in [*WARDS, "attic"]]
    (counts,), cells = solver.opened("counts"), layout.categories["ward"]
    counted = [
        g & w
        for g, a in zip(groups, counts["asked"], strict=True)
        for w, c in zip(wards, cells, strict=False)
        if a[c]
    ]
    found = failing_pieces(frame, groups + counted, [g & w for g in groups for w in wards])
    leaves = np.where(frame.age.isna(), np.nan, leaves_of(frame.age.fillna(0)))
    counted = [
        group & (leaves < end)
        for total in solver.opened("bins")
        for group, asked in zip(groups, total["asked"][:, 0], strict=True)
        for end in total["ends"][0, asked > 0]
    ]
    assert len(counted) > 10
    return found + failing_pieces(frame, groups + counted, stretches(leaves, groups))


def small_pieces_of_curves(frame, min_cell):
    keys = {"privacy.min_cell": min_cell, "curves": ["ward"], "columns": ["platelets"]}
    plan, rows = prepared("cox", frame, keys, ATTIC)
    (total,), grid = unmasked.coordinated(plan, rows)[0].opened("curves"), sorted(curve_times(plan))
    slots = np.searchsorted(grid, frame.months) + np.searchsorted(grid, frame.months, "right")
    wards = [(frame.ward == ward).to_numpy() for ward in [*WARDS, "attic"]]
    groups, ways = [np.ones(len(frame), bool), *wards], [frame.y.to_numpy() == y for y in (0, 1)]
    counted = [
        groups[g] & ways[way] & (slots <= end) for g, way, end in np.argwhere(total["asked"])
    ]
    assert len(counted) > 15
    sets = [way & each for way in ways for group in groups for each in (group, ~group)]
    return failing_pieces(frame, counted, stretches(slots * 1.0, sets))


@pytest.mark.parametrize("pieces", [small_pieces_of_table_1, small_pieces_of_curves])
def test_no_small_piece_follows_from_the_counts(pieces):
    assert pieces(untidy(0), 1) > 0
    assert [pieces(untidy(seed), 10) for seed in range(2)] == [0, 0]


def test_a_category_or_a_column_of_two_sites_is_not_summed():
    frame = cohort("binomial", sites=4)
    frame.loc[frame.site == 0, "ward"], frame.loc[frame.site < 2, "age"] = "attic", np.nan
    control, found = (
        statistics("binomial", frame, {"privacy.min_cell": k}, ATTIC) for k in (1, 10)
    )
    for key in (
        ("ward", "count", "attic"),
        ("age", "count", ""),
        ("age", "mean", ""),
        ("age", "median", ""),
    ):
        assert (control[key] is None, found[key] is None) == (False, True)
    assert ("ward", "count_under", "attic") not in found
    assert [found["ward", "count", ward] for ward in WARDS].count(None) == 1


def test_the_bins_do_not_count_the_patients_of_a_site_that_lacks_a_column():
    frame = cohort("binomial", sites=4)
    frame.loc[frame.site == 0, "age"] = np.nan
    plan, rows = prepared("binomial", frame, method="statistics")
    solvers = [unmasked.coordinated(plan, rows)[0] for _ in range(6)]
    totals = [{each["below"][0, 0].max() for each in s.opened("bins")} for s in solvers]
    assert {len(own) for own in totals} == {1}  # the noise is the same in each sum of a run
    assert len(set.union(*totals)) > 1
    found = statistics("binomial", frame)
    assert found["age", "count", ""] is None
    assert found["age", "mean", ""] == pytest.approx(frame.age.mean(), abs=0.6)
    assert found["age", "median", ""] == pytest.approx(frame.age.median(), abs=1)


def test_an_outlier_costs_the_mean_but_not_the_quartiles():
    frame = cohort("binomial")
    frame.loc[0, "age"] = 999
    found = statistics("binomial", frame)
    assert {found["age", key, at] for key in ("mean", "sd") for at in ("", "y=0", "y=1")} == {None}
    assert found["age", "median", ""] == frame.age.median()


def test_a_lone_patients_outcome_is_not_tested():
    frame = cohort("binomial")
    frame.loc[0, "ward"] = "attic"
    plan, rows = prepared("binomial", frame, {}, ATTIC, "statistics")
    attic = CellLayout(Variables(plan.data)).categories["ward"][3]
    asked = sum(each["asked"] for each in unmasked.coordinated(plan, rows)[0].opened("cells"))
    assert asked[:, attic].tolist() == [1, 0, 0]


@pytest.mark.parametrize("least", [2, 3, 4, 5, 10])
@pytest.mark.parametrize("of_three", [False, True])
def test_a_full_span_has_enough_patients_from_all_three_sites(least, of_three):
    counts = np.indices((13, 13, 13)).reshape(3, -1)
    cast = [votes(c, least, is_first=n == 0, of_three=of_three) for n, c in enumerate(counts)]
    is_full = sum(cast) >= fullness_test("full", (1,), least, of_three=of_three).least
    is_enough = (counts.sum(0) >= least) & counts.all(0)
    assert sum(cast).min() > 0
    assert is_enough[is_full].all()
    assert is_full[is_enough if of_three else counts.min(0) >= least / 2].all()


def test_a_cohort_under_the_limit_is_refused():
    with pytest.raises(InputError, match="the cohort has fewer than 50 patients"):
        statistics("binomial", cohort("binomial", rows=40), {"privacy.min_cell": 50})


@pytest.mark.parametrize("value", [0.0, 1.0, -1.0, 0.1, -54.3, 1e-20, 3e30])
def test_a_value_lies_in_its_leaf(value):
    leaf = int(leaves_of(value))
    assert value_of(leaf) <= value < value_of(leaf + 1)
