"""A round's time: against the number of sources and a bare loop, and where it goes."""

import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.accuracy.references import Reference
from benchmarks.accuracy.shifted_digits import shifted_study
from benchmarks.studies import digits_study
from secure_fed import simulate
from secure_fed.clients.dataset import load_site_data

ROUNDS = 4
QUIET = {"rounds": ROUNDS, "evaluation": {"holdout": 0.0}, "gala.warmup": 0.0}


def round_seconds(study):
    """The least of the rounds, by the clock: all that a run does from one round to the next."""
    with tempfile.TemporaryDirectory() as out:
        steps = simulate(study, out, progress=False).metrics["steps"]
    return min(
        sum(step["seconds"] for step in steps if step["round"] == number)
        for number in range(1, ROUNDS + 1)
    )


def bare_seconds(sites):
    """FedAvg on the same network and batches, in torch alone, with no protection."""
    layers = []
    for before, after in ((3, 24), (24, 48), (48, 64)):
        conv = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [conv, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]
    dense = nn.Flatten(), nn.Linear(1024, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 10)
    net, times = nn.Sequential(*layers, *dense), []
    shared = {name: value.clone() for name, value in net.state_dict().items()}
    for _ in range(ROUNDS):
        started, total = time.perf_counter(), dict.fromkeys(shared, 0)
        for rows in sites:
            net.load_state_dict(shared)
            optimiser = torch.optim.SGD(net.parameters(), 0.03, 0.9, weight_decay=5e-4)
            for batch in torch.randperm(len(rows)).split(64):
                x = (rows.x[batch] / 127.5 - 1).contiguous(memory_format=torch.channels_last)
                F.cross_entropy(net(x), rows.y[batch]).backward()
                optimiser.step()
                optimiser.zero_grad()
            total = {name: total[name] + value for name, value in net.state_dict().items()}
        shared = {name: value / len(sites) for name, value in total.items()}
        times.append(time.perf_counter() - started)
    return min(times)


def profile(study):
    """Shares of the operators' time in a round of COPA.

    It runs the plaintext form, since the profiler does not follow the threads of simulated sites.
    """
    reference, spent = (
        Reference(study.replace({"method": "copa", "rounds": 1}).compiled.plan),
        Counter(),
    )
    with torch.profiler.profile() as profiler:
        reference.copa()
    for event in profiler.key_averages():
        kinds = (kind for kind in ("convolution", "max_pool", "mm") if kind in event.key)
        spent[next(kinds, "other")] += event.self_cpu_time_total
    return {kind: f"{own / spent.total():.0%}" for kind, own in spent.most_common()}


def show(what, seconds, baseline):
    print(
        f"| {what} | {seconds:.2f} s | {baseline:.2f} s | {seconds / baseline:.2f}× |", flush=True
    )


def main():
    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    print("| A round of | Time | Baseline | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # A target as small as a site, so that its fixed cost does not flatter the ratio.
        few, many = (
            shifted_study(folder / str(n), "mnistm", sources=n, target_rows=500) for n in (4, 16)
        )
        for method in ("gala", "copa"):
            keys = QUIET | {"method": method}
            times = (round_seconds(study.replace(keys)) for study in (many, few))
            show(f"`{method}`, 16 sources against 4", *times)
        study = digits_study(folder / "digits", "mnistm")
        fedavg = study.replace(QUIET | {"method": "fedavg", "target": {}})
        settings = fedavg.compiled.plan
        sites = [
            load_site_data(settings, n, site.path).train.as_tensors()
            for n, site in settings.sites.items()
        ]
        show("`fedavg`, against a bare loop", round_seconds(fedavg), bare_seconds(sites))
        copa = study.replace(QUIET | {"method": "copa"})
        alone = round_seconds(copa)
        mixed = round_seconds(copa.replace({"precision": "mixed"}))
        show("`copa` in mixed precision, against full", mixed, alone)
        shares = profile(study)
        torch.set_num_threads(cores)
        show(f"`copa` side by side on {cores} cores, against one", round_seconds(copa), alone)
        times = round_seconds(fedavg), bare_seconds(sites)
        show(f"`fedavg` side by side, against a bare loop, on {cores} cores", *times)
    print(shares)


if __name__ == "__main__":
    main()
