"""No total of a training method carries a mark by which it could be split among the sites."""

import pytest
import torch

from secure_fed.data.rows import Rows
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import SgdTrainer, TrainingJob
from tests.clients.hostile import playing


@pytest.mark.parametrize(("rows", "levels"), [(10, 16), (80, 32), (127, 32), (60_000, 128)])
def test_the_grid_of_agreements_follows_the_smallest_site(table_study, rows, levels):
    keys = {f"sites.{name}.rows": 60_000 for name in "abc"} | {"sites.d.rows": rows}
    (agreement,) = table_study.replace(keys).compiled.plan.steps[0].sums
    assert agreement.resolution == 1 / levels


@pytest.mark.parametrize(("variant", "step"), [("copa", "agreement"), ("gala", "centroids")])
def test_rates_and_directions_are_summed_as_whole_multiples_of_one_step(variant, step):
    with playing(variant, training={"learning_rate": 1.0}) as play:
        made, position = play.made, play.schedule.position(1, step)
        total = made.conduct(position, play.broadcast(position), made.handlers).total[step]
    resolution = made.plan.steps[position.step].sums[0].resolution
    exact = torch.stack([own[step] for own in made.truth.values()]) / resolution
    assert resolution >= 2**-7
    assert not torch.allclose(exact, exact.round())
    torch.testing.assert_close(total / resolution, exact.round().sum(0), atol=1e-9, rtol=0)


def test_a_small_sites_first_update_is_not_its_share_of_each_class(table_study):
    plan = table_study.replace({"training.weight_decay": 0.0}).compiled.plan
    rows = Rows(torch.randn(11, 3), (torch.arange(11) < 4).long())

    def implied_count(slope):
        head = torch.tensor([[slope] * 3 + [0.0]] * 2, requires_grad=True)
        SgdTrainer(plan, "a", 0).fit(TrainingJob("train", 1, 1), Objective(None, head), rows)
        return 11 * (0.5 + head[1, -1].item() / plan.training.learning_rate)

    assert implied_count(1.0) == pytest.approx(4)  # the control: one step at even odds
    assert abs(implied_count(0.0) - 4) > 0.01


def test_the_two_halves_are_disjoint_and_never_change(table_study):
    rows = Rows(torch.eye(9), torch.ones(9).long())

    def used(half, round_):
        head = torch.ones(2, 10, requires_grad=True)
        trainer = SgdTrainer(table_study.compiled.plan, "a", seed=None)  # as at a deployed site
        trainer.fit(TrainingJob("head", round_, 1), Objective(None, head, half=half), rows)
        return (head[1] > head[0])[:-1].tolist()

    assert used(0, 1) == used(0, 2) == [not row for row in used(1, 1)]
