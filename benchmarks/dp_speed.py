"""An epoch of DP-SGD against one without DP and against stock Opacus; and its peak memory.

Each ratio is the median over some rounds, in each of which all trainers run once, on one core.
The plain epoch is secure-fed's own trainer on the same rows, loss and batch size. It runs on the
network that DP trains, and again with the norm layers that the method has by default without DP.
"""

import argparse
import statistics
import time
import warnings
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping, register_grad_sampler
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

from benchmarks.speed.meter import peak_megabytes
from secure_fed import Study
from secure_fed.data.rows import Rows, as_input
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.hbin import PerRow
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import SgdTrainer, TrainingJob
from secure_fed.privacy.account import Account
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.privacy.fixed_batches import FixedBatches, batch_size_for
from secure_fed.privacy.trainer import PrivateTrainer

ROWS, COLUMNS = 1024, 30
METHODS = ("fedavg", "gala", "copa")
BATCH = {"cnn": 128, "mlp": 64}  # the defaults under DP

# Stock Opacus gets our sampler for HBIN's parameters too, in place of its slower fallback.
register_grad_sampler(PerRow)(lambda layer, inputs, backprops: {layer.values: backprops})


def made_up_rows(network, count):
    if network == "mlp":
        return Rows(torch.randn(count, COLUMNS), torch.randint(10, (count,)))
    x = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return Rows(x, torch.randint(10, (count,)))


def plan_for(method, network, rows, *, private, physical=64, **model):
    data = {"kind": "tensors", "shape": [COLUMNS]} if network == "mlp" else {"kind": "images"}
    study = {
        "method": method,
        "sites": {name: {"rows": len(rows)} for name in "abc"},
        "target": {"path": "unread"},
        "data": data | {"classes": list("0123456789")},
        "evaluation": {"holdout": 0},
        "training": {"batch_size": BATCH[network]},
        "model": {"name": network, **model},
    }
    if private:
        study["privacy"] = {"epsilon": 3, "physical_batch_size": physical}
    return Study(study).compiled.plan


def objective_for(plan):
    """Return what a site of this method minimises in a round, on a new network."""
    extractor = Extractor(plan)
    head = extractor.trainable(extractor.initial_head)
    if plan.method == "copa":
        return Objective(extractor, head, "both", [(1.0, extractor.initial_head)])
    return Objective(extractor, head, "mixed" if plan.training.augment else "plain")


def ours(plan, rows):
    if plan.private:
        trainer = PrivateTrainer(plan, plan.training_rows("a"), Account(plan_privacy(plan, "a")))
    else:
        trainer = SgdTrainer(plan, "a", 0)
    objective, started = objective_for(plan), time.process_time()
    trainer.fit(TrainingJob("train", 1, 1), objective, rows)
    return time.process_time() - started


def packed(plan, rows):
    """Time DP-SGD on full batches, to show what the padding costs. This is not private."""

    def deal(batches, chosen):
        return [(own, torch.arange(len(own))) for own in torch.split(chosen, batches._count)]

    with mock.patch.object(FixedBatches, "_deal", deal):
        return ours(plan, rows)


def stock(plan, rows, *, ghost):
    objective, size = objective_for(plan), plan.training.batch_size
    network = nn.Sequential(objective.extractor.module, nn.Linear(plan.model.width, 10))
    for layer in network.modules():
        if isinstance(layer, PerRow):  # Opacus's hooks fire only if the input is in the graph
            layer.forward = lambda h, own=layer: own.values + 0 * h[:, 0, 0, :1]
    optimiser = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=5e-4)
    privacy = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": size}
    if ghost:
        model = GradSampleModuleFastGradientClipping(network, max_grad_norm=1.0)
        optimiser = DPOptimizerFastGradientClipping(optimiser, **privacy)
        criterion = DPLossFastGradientClipping(model, optimiser, nn.CrossEntropyLoss())
    else:
        model, optimiser = GradSampleModule(network), DPOptimizer(optimiser, **privacy)
        criterion = nn.CrossEntropyLoss()
    generator, started = torch.Generator(), time.process_time()
    for _ in range(len(rows) // size):
        batch = rows.take(torch.rand(len(rows)) < size / len(rows))
        views = [view.contiguous() for view in objective.views_of(as_input(batch.x), generator)]
        loss = criterion(model(views[0]), batch.y)
        for _, peer in objective.frozen:
            features = network[0](views[-1])
            loss = loss + F.cross_entropy(F.linear(features, peer[:, :-1], peer[:, -1]), batch.y)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return time.process_time() - started


def padding(plan, rows):
    """Return the size of DP's fixed batches, and how many slots it computes for each row."""
    size = batch_size_for(rows.x.shape[1:], torch.device("cpu"), plan.physical_batch_size)
    sample, batches = torch.arange(plan.training.batch_size), FixedBatches(size)
    counts = [len(list(batches.run(lambda *_: None, rows, sample))) for _ in range(100)]
    return size, size * statistics.mean(counts) / len(sample)


def compare(method, network, repeats, *, with_opacus):
    rows = made_up_rows(network, ROWS)
    private = plan_for(method, network, rows, private=True)
    default = plan_for(method, network, rows, private=False)
    trainers = {"DP": partial(ours, private, rows)}
    for norm in dict.fromkeys([private.model.norm, default.model.norm]):
        plain = plan_for(method, network, rows, private=False, norm=norm)
        trainers[f"no DP, {norm} norm"] = partial(ours, plain, rows)
    trainers["DP on packed batches, which is not private"] = partial(packed, private, rows)
    if network == "mlp":
        roomy = plan_for(method, network, rows, private=True, physical=512)
        trainers["DP with a physical batch of 512"] = partial(ours, roomy, rows)
    if with_opacus:
        trainers["Opacus's hooks"] = partial(stock, private, rows, ghost=False)
        if method != "copa":  # it refuses two views
            trainers["Opacus's ghost clipping"] = partial(stock, private, rows, ghost=True)
    times = [{name: run() for name, run in trainers.items()} for _ in range(repeats)]
    size, slots = padding(private, rows)
    print(f"{network}, {method}: DP pads to batches of {size}, {slots:.2f} slots for each row")
    for name in trainers:
        rate = ROWS / statistics.median(each[name] for each in times)
        ratio = statistics.median(each["DP"] / each[name] for each in times)
        against = "" if name == "DP" else f"; DP takes {ratio:.2f}× the time"
        print(f"  {name}: {rate:,.0f} rows/s{against}", flush=True)


def memory():
    rows = made_up_rows("cnn", 2 * BATCH["cnn"])
    plan = plan_for("copa", "cnn", rows, private=True, width=29_000)
    seconds, peak = ours(plan, rows), peak_megabytes() / 1000
    count = sum(parameter.numel() for parameter in Extractor(plan).parameters()) / 1e6
    print(
        f"{count:.0f}M parameters, two views: {peak:.2f} GB at the peak, "
        f"{len(rows) / seconds:.0f} rows/s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="leave out Opacus and the memory")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if not options.quick:
        memory()  # first, since the peak is the whole process's
    for network in BATCH:
        for method in METHODS:
            compare(method, network, options.repeats, with_opacus=not options.quick)


if __name__ == "__main__":
    main()
