"""A new task is one file. This one is ordinal regression, whose head is no matrix."""

import csv
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from secure_fed import InputError, Study, evaluate, load_model, simulate
from secure_fed.learning.objective import Objective
from secure_fed.privacy.gradients import gradients_of_batch
from secure_fed.scores.classes import add_confusion, one_hot
from secure_fed.tasks import TASKS, register_task
from secure_fed.tasks.base import Task
from secure_fed.tasks.head import Head
from secure_fed.tasks.score_table import ScoreTable
from tests.examples import write_csv
from tests.slow import slow_except

GRADES = ["mild", "moderate", "severe"]


class CumulativeLogits(nn.Module):
    def __init__(self, width, cuts):
        super().__init__()
        self.slope = nn.Parameter(torch.randn(width) / width)
        self.cuts = nn.Parameter(torch.linspace(-1, 1, cuts))

    def forward(self, features):
        return (features @ self.slope)[:, None] - self.cuts


class CumulativeHead(Head):
    """One vector: a slope that all grades share, and then the cuts between the grades."""

    def __init__(self, cuts):
        self.cuts = cuts

    def shape(self, width):
        return (width + self.cuts,)

    def width(self, shape):
        return shape[0] - self.cuts

    def apply(self, features, head):
        return (features @ head[: -self.cuts])[:, None] - head[-self.cuts :]

    def module(self, width):
        return CumulativeLogits(width, self.cuts)

    def parts(self, head):
        return {"slope": head[: -self.cuts], "cuts": head[-self.cuts :]}

    def join(self, parts):
        return torch.cat([parts["slope"], parts["cuts"]])

    def ignores_features(self, head):
        return not head[: -self.cuts].any()


class Ordinal(Task):
    name, headline = "ordinal", ("accuracy",)
    needed_keys, optional_keys = ("classes",), ("label",)
    counts_each_row_once = True

    def __init__(self, data):
        super().__init__(data)
        self.outputs = len(data.classes) - 1
        self.columns = ["grade", *(f"p_over_{name}" for name in data.classes[:-1])]

    @property
    def head(self):
        return CumulativeHead(self.outputs)

    def read_labels(self, cells):
        places = cells.classes(cells.columns[0])
        return np.where(places < 0, np.nan, places)

    def made_up_labels(self, rows):
        return (torch.arange(rows) % len(self.data.classes)).double()

    def loss(self, outputs, y):
        is_over = y[:, None] > torch.arange(self.outputs)
        return F.binary_cross_entropy_with_logits(outputs, is_over.to(outputs))

    def predictions(self, outputs):
        return outputs.sigmoid()

    def calls(self, p, threshold):
        return [[self.data.classes[place]] for place in (p > 0.5).sum(1)]

    def score_table(self, terms):
        return ScoreTable("grades", "counts of grades", (self.outputs + 1, self.outputs + 1))

    def table_entries(self, table, p, y):
        return one_hot(y, self.outputs + 1), one_hot((p > 0.5).sum(1), self.outputs + 1)

    def score_totals(self, sheet, table, threshold):
        add_confusion(sheet, sheet.sample.totals)
        return float(sheet.sample.totals.sum())

    def score_rows(self, sheet, p, y, threshold):
        true, called = self.table_entries(None, p, y)
        add_confusion(sheet, (true.T * sheet.sample.totals) @ called)


def hospital(path, seed):
    rng = np.random.default_rng(seed)
    marker = rng.uniform(0, 3, 300)
    grades = (marker + rng.normal(0, 0.1, 300)).clip(0, 2).astype(int)
    rows = [[f"{value:.3f}", GRADES[grade]] for value, grade in zip(marker, grades, strict=True)]
    return str(write_csv(path, [["marker", "grade"], *rows]))


@pytest.fixture
def study(tmp_path):
    register_task(Ordinal)
    data = {"kind": "table", "task": "ordinal", "label": "grade", "classes": GRADES}
    data["columns"] = {"marker": {"range": [0, 3]}}
    sites = {s: {"rows": 300, "path": hospital(tmp_path / f"{s}.csv", ord(s))} for s in "abc"}
    yield Study({"data": data, "sites": sites, "rounds": 6})
    del TASKS[Ordinal.name]


@pytest.mark.parametrize(
    "keys", slow_except([{}, {"privacy.epsilon": 8.0}], {}), ids=["plain", "dp"]
)
def test_it_runs_through_simulate_predict_evaluate_and_audit(study, keys, tmp_path, command):
    run = simulate(study.replace(keys), tmp_path / "run", progress=False)
    assert (run.metrics["task"], run.metrics["method"]) == ("ordinal", "fedavg")
    assert run.metrics["accuracy"] > 0.55  # on the sites' held-out rows; chance is a third
    assert load_model(run).head.cuts.shape == (2,)

    outside = hospital(tmp_path / "outside.csv", 0)
    assert command("predict", "run", outside, "--out", "p.csv")[0] == 0
    with (tmp_path / "p.csv").open() as written, (tmp_path / "outside.csv").open() as given:
        pairs = list(zip(csv.DictReader(written), csv.DictReader(given), strict=True))
    assert list(pairs[0][0]) == ["id", "grade", "p_over_mild", "p_over_moderate"]
    right = np.mean([called["grade"] == true["grade"] for called, true in pairs])
    assert right > 0.7

    evaluate(run, outside, tmp_path / "scores")
    scores = json.loads((tmp_path / "scores/metrics.json").read_text())
    assert scores["accuracy"] == pytest.approx(right)
    assert command("audit", "run")[0] == 0


def test_under_dp_each_row_has_its_own_gradient_of_such_a_head(study):
    task, head = study.compiled.plan.task, torch.randn(6, requires_grad=True)
    x, y, wanted = torch.randn(5, 4), task.made_up_labels(5), torch.tensor([1, 4])
    (found,) = gradients_of_batch(Objective(None, head), task, [x], y, wanted)
    losses = (task.loss(task.head.apply(x[[row]], head), y[[row]]) for row in wanted.tolist())
    alone = torch.stack([torch.autograd.grad(loss, head)[0] for loss in losses])
    torch.testing.assert_close(found.values, alone)


def test_a_method_that_needs_a_linear_head_refuses_it(study):
    with pytest.raises(InputError, match="does not support the task ordinal; use one of fedavg"):
        study.replace({"method": "fedsgd"})


def test_a_task_cannot_take_anothers_name():
    with pytest.raises(InputError, match="another task is called survival"):
        register_task(type("Twin", (Ordinal,), {"name": "survival"}))
