"""A DP epoch against stock Opacus on the same model and loss; and memory at 30M parameters."""

import copy
import time
import warnings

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
from secure_fed.learning.augment import image_view
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.hbin import PerRow
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import TrainingJob
from secure_fed.privacy.account import Account
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.privacy.trainer import PrivateTrainer

ROWS, BATCH, REPEATS = 1024, 128, 3

# Stock Opacus gets our sampler for HBIN's parameters too, in place of its slower fallback.
register_grad_sampler(PerRow)(lambda layer, inputs, backprops: {layer.values: backprops})


def setting(rows, **model):
    settings = Study(
        {
            "method": "copa-dg",
            "sites": {name: {"rows": rows} for name in "abc"},
            "data": {"kind": "images", "classes": list("0123456789")},
            "evaluation": {"holdout": 0},
            "training": {"batch_size": BATCH},
            "privacy": {"epsilon": 3},
            "model": model,
        }
    ).compiled.plan
    x = torch.randint(256, (rows, 3, 32, 32), dtype=torch.uint8)
    return settings, Extractor(settings), Rows(x, torch.randint(10, (rows,)))


def ours(settings, extractor, rows, peer):
    head = extractor.trainable(extractor.initial_head)
    objective = Objective(extractor, head, *(() if peer is None else ("both", [(1.0, peer)])))
    account = Account(plan_privacy(settings, "a"))
    trainer = PrivateTrainer(settings, settings.training_rows("a"), account)
    started = time.perf_counter()
    trainer.fit(TrainingJob("train", 1, 1), objective, rows)
    return time.perf_counter() - started


def stock(settings, extractor, rows, peer, ghost):
    network = nn.Sequential(copy.deepcopy(extractor.module), nn.Linear(settings.model.width, 10))
    for layer in network.modules():
        if isinstance(layer, PerRow):  # Opacus's hooks fire only if the input is in the graph
            layer.forward = lambda h, own=layer: own.values + 0 * h[:, 0, 0, :1]
    optimiser = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=5e-4)
    privacy = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": BATCH}
    if ghost:
        model = GradSampleModuleFastGradientClipping(network, max_grad_norm=1.0)
        optimiser = DPOptimizerFastGradientClipping(optimiser, **privacy)
        criterion = DPLossFastGradientClipping(model, optimiser, nn.CrossEntropyLoss())
    else:
        model, optimiser = GradSampleModule(network), DPOptimizer(optimiser, **privacy)
        criterion = nn.CrossEntropyLoss()
    generator, started = torch.Generator(), time.perf_counter()
    for _ in range(len(rows) // BATCH):
        batch = rows.take(torch.rand(len(rows)) < BATCH / len(rows))
        x = as_input(batch.x)
        loss = criterion(model(x), batch.y)
        if peer is not None:
            features = network[0](image_view(x, generator))
            loss = loss + F.cross_entropy(F.linear(features, peer[:, :-1], peer[:, -1]), batch.y)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return time.perf_counter() - started


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    large = setting(2 * BATCH, width=29_000)
    seconds = ours(*large, large[1].initial_head)
    peak = peak_megabytes() / 1000
    count = sum(parameter.numel() for parameter in large[1].parameters()) / 1e6
    print(
        f"{count:.0f}M parameters, two views: {peak:.2f} GB at the peak, "
        f"{2 * BATCH / seconds:.0f} rows/s"
    )
    del large
    for name, norm, views in [
        ("fedavg", "layer", 1),
        ("gala", "group-hbin", 1),
        ("copa", "group-hbin", 2),
    ]:
        small = setting(ROWS, norm=norm)
        arguments = (*small, small[1].initial_head if views == 2 else None)
        modes = {"hooks": False} | ({"ghost clipping": True} if views == 1 else {})
        times = [
            [ours(*arguments), *(stock(*arguments, g) for g in modes.values())]
            for _ in range(REPEATS)
        ]
        own, *others = torch.tensor(times).amin(0).tolist()
        ratios = ", ".join(
            f"{t / own:.2f}× as fast as {m}" for m, t in zip(modes, others, strict=True)
        )
        print(f"{name}'s model and loss: {ROWS / own:.0f} rows/s, {ratios}", flush=True)


if __name__ == "__main__":
    main()
