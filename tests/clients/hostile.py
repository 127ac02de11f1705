"""Real sites on a small table, for tests that play the coordinator by hand."""

from contextlib import contextmanager

import torch

from secure_fed.data.rows import Rows
from secure_fed.plan.steps import TARGET_ROWS
from secure_fed.protocols.messages import Keys, PairKey, Refusal
from secure_fed.runtime.broadcasts import compose_broadcast, fill_fields
from secure_fed.study.checks import validate
from secure_fed.threat_models.federation import federation
from tests import texts
from tests.examples import first_model

TABLE = {"kind": "table", "columns": {name: {"range": [-4, 4]} for name in "xyz"}}
OUTCOME = TABLE | {"label": "ill", "classes": ["no", "yes"]}
SURVIVAL = OUTCOME | {"task": "survival", "time": "days", "time_bins": [1, 2, 4]}
MASKS = {
    "data": {"kind": "images", "task": "segmentation", "classes": ["no", "yes"], "image_size": 16},
    "model": {"width": 2},
}
SIGNALS = {"kind": "signals", "shape": [3, 8], "classes": ["no", "yes"]}
VARIANTS = {
    "fedavg": {"method": "fedavg"},
    "copa-dg": {"method": "copa-dg"},
    "copa": {"method": "copa"},
    "copa-shared": {"method": "copa", "target": {"share": True, "rows": 6}},
    "gala": {"method": "gala"},
    "copa-linear": {"method": "copa", "model": {"name": "linear"}},
    "gala-linear": {"method": "gala", "model": {"name": "linear"}},
    "copa-signals": {"method": "copa", "data": SIGNALS, "model": {"name": "cnn1d", "width": 4}},
    "gala-signals": {"method": "gala", "data": SIGNALS, "model": {"name": "cnn1d", "width": 4}},
    "centroids": {"method": "centroids", "model": {"name": "linear"}},
    "fedsgd": {"method": "fedsgd"},
    "copa-masks": {"method": "copa"} | MASKS,
    "gala-masks": {"method": "gala"} | MASKS,
    "gala-text": {"method": "gala", "data": texts.data_keys(), "model": {}},
    "copa-lora": {"method": "copa", "data": texts.data_keys(), "model": {"lora_rank": 1}},
    "statistics": {"method": "statistics", "data": OUTCOME, "rounds": 24},
    "glm": {"method": "glm", "data": OUTCOME},
    "cox": {"method": "cox", "data": SURVIVAL},
}


def rows_of(site, plan=None, count=12):
    generator = torch.Generator().manual_seed(ord(site))
    if plan and plan.task.has_masks:
        x = torch.randint(256, (count, 3, 16, 16), generator=generator, dtype=torch.uint8)
        return Rows(x, (x[:, 0] > 127).to(torch.int8))
    if plan and plan.data.text:
        return Rows(texts.token_rows(count, generator), torch.arange(count) % 2)
    x = torch.randn(count, 3, generator=generator)
    y = (x[:, 0] > 0).long()
    y[12::3] = 1 - y[12::3]  # so that a regression on more rows converges
    if plan and plan.data.kind == "signals":
        return Rows(x[:, :, None] + torch.randn(count, 3, 8, generator=generator), y)
    if plan is None or "model" in plan.agreed:
        return Rows(x, y)
    if plan.data.task == "survival":
        y = torch.stack([x[:, 1].abs().double(), y], dim=1)
    return Rows(x.double(), y)


class Play:
    def __init__(self, made):
        self.made, self.schedule, self.model = made, made.schedule, first_model(made.plan)
        if "model" not in made.plan.agreed:  # it starts at zero, which no scale would change
            self.model = {name: value + 0.1 for name, value in self.model.items()}

    def parts(self, position, history=None, scale=1.0):
        """What an honest coordinator could broadcast there, after that history."""
        opened = self.schedule.opened(position.round, history or self.made.history)
        step = self.schedule.steps[position.step]  # even in a round that lacks it
        values = {name: scale * value for name, value in self.model.items()} | {
            TARGET_ROWS: rows_of("t").x[:5],
            "pseudo_labels": torch.tensor([0, 1, -1, 1, 0]),
            "agreement_total": torch.tensor([2.0]),
            "target_centroids": torch.eye(self.made.plan.network.width)[:2],
            "mean_score": torch.tensor(0.5),
            "coarse": torch.tensor(0),
        }
        for field in step.fields:
            if self.made.plan.formula:  # a regression's limits, and which of its counts passed
                values.setdefault(field.name, torch.full(field.shape, field.high or 1e6))
            if field.name.startswith("held-out"):
                values[field.name] = torch.ones(field.shape)
            if not field.optional:
                values.setdefault(field.name, torch.full(field.shape, field.low or 0))
        return fill_fields([field for field in step.fields if field.is_due(opened)], values)

    def broadcast(self, position, history=None, scale=1.0):
        return composed(self.parts(position, history, scale))

    def start(self, position, history=None, broadcast=None, past=None):
        history = history or self.made.history
        broadcast = broadcast or self.broadcast(position, history)
        return broadcast.start(set(), past or history.since(0))

    def begin(self, site, round_, step, **shown):
        """Send one site the start of a sum. Returns the code of its refusal, if any."""
        position = self.schedule.position(round_, step)
        answer = self.made.ask(site, position, self.start(position, **shown))
        assert isinstance(answer, Keys | PairKey | Refusal)
        return getattr(answer, "code", None)

    def open(self, round_, step, absent="", scale=1.0):
        """One honest sum. Returns the history after it."""
        position = self.schedule.position(round_, step)
        links = self.made.handlers | dict.fromkeys(absent, lambda request: None)
        self.made.conduct(position, self.broadcast(position, scale=scale), links)
        return self.made.history

    def restart(self, site, **options):
        self.made.seat(site, rows_of(site, self.made.plan), resume=True, **options)


def composed(parts):
    return compose_broadcast(**parts)


def plan_of(variant, sites="abcd", threshold=None, rows=12, **more):
    if VARIANTS[variant].get("data") == texts.data_keys():
        more = {"model": texts.model_keys(**VARIANTS[variant]["model"])} | more
    return validate(
        {
            "rounds": 12,
            "data": {"kind": "tensors", "shape": [3], "classes": ["no", "yes"]},
            "sites": {site: {"rows": rows} for site in sites},
            "target": {},
            "model": {"name": "mlp", "width": 4},
            "training": {"epochs": 1, "batch_size": 6},
            "evaluation": {"holdout": 0.25},
            "aggregation": {"threshold": threshold or len(sites)},
        }
        | ({"copa": {"confidence": 0.5}} if VARIANTS[variant]["method"] == "copa" else {})
        | VARIANTS[variant]
        | more
    ).plan


@contextmanager
def playing(variant, sites="abcd", threshold=None, **more):
    plan = plan_of(variant, sites, threshold, **more)
    with federation(plan, {site: rows_of(site, plan) for site in sites}) as made:
        yield Play(made)
