"""Attacks that take a total apart. Each succeeds on its control, and fails on the product."""

import pytest

from secure_fed.threat_models import dropouts, groups, held_out, rounding
from secure_fed.threat_models.lab import Lab
from tests import examples


@pytest.mark.parametrize(
    "experiment",
    [
        dropouts.ordinary_dropout,
        groups.groups_of_two,
        rounding.agreement_grid,
        pytest.param(rounding.public_dither, marks=pytest.mark.slow),
    ],
)
def test_it_succeeds_only_on_the_control(tmp_path, experiment):
    (finding,) = experiment(Lab(examples.table_study(tmp_path, 3).compiled.plan))
    assert finding.control.score > 0.8
    assert finding.succeeded(finding.control)
    assert finding.defended.score < finding.needed / 2


def test_held_out_rows_are_rebuilt_only_with_a_min_cell_of_one(table_study):
    from_sums, from_metrics = held_out.small_cells(Lab(table_study.compiled.plan))
    assert min(from_sums.control.score, from_metrics.control.score) >= 1
    assert from_sums.defended.score == from_metrics.defended.score == 0


@pytest.mark.parametrize("experiment", [dropouts.ordinary_dropout, dropouts.staged_dropout])
def test_a_study_that_can_spare_a_site_is_told_to_raise_its_threshold(table_study, experiment):
    (finding,) = experiment(Lab(table_study.replace({"aggregation.threshold": 3}).compiled.plan))
    found = finding.as_json()
    assert (found["defended_succeeded"], found["stopped_by"]) == (True, "aggregation.threshold = 4")
