"""Measure the secure sum against its baselines, print the tables, and draw the plot."""

import argparse
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.speed.whole_run import seconds_by_backend
from benchmarks.studies import DATA

HERE = Path(__file__).parent
OUT = HERE.parent / "out"
FLOWER = "flwr==1.42.0"
LARGE, MEDIUM, SMALL = 11_200_000, 1_120_000, 100_000
ROSTERS = (4, 16, 64, 256)
AGAINST_FLOWER = (
    (10, LARGE, ("masked", "masked, 16 bits", "masked, 16 bits, all needed")),
    (50, SMALL, ("masked", "masked, all needed", "masked, 16 bits, all needed")),
    (100, SMALL, ("masked, later", "masked, all needed, later")),
)
PARTS = ("masked", "ckks", "sites", "digits")


@cache
def flower_python():
    """Flower's pins conflict with ours, so it gets a venv of its own."""
    venv = OUT / "flower-venv"
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", FLOWER], check=True)
        (venv / "installed").touch()
    return venv / "bin/python"


@cache
def measure(kind, sites, values, dropouts=0, repeats=1):
    """The least CPU time of `repeats` runs. Prints a row of the first table."""
    command = [sys.executable, "-m", "benchmarks.speed.ours", kind, sites, values, dropouts]
    if kind == "flower":
        command = [flower_python(), HERE / "flower.py", sites, values]
    environment = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "OPENBLAS_NUM_THREADS": "1"}
    outputs = [
        subprocess.check_output(list(map(str, command)), env=environment) for _ in range(repeats)
    ]
    found = min(map(json.loads, outputs), key=lambda run: run["all"])
    gone = f", {dropouts} drop out" if dropouts else ""
    print(
        f"| {sites} × {values / 1e6:g}M{gone} | {kind} | {found['site']:.3f} "
        f"| {found['coordinator']:.2f} | {found['all']:.2f} | {found['upload']:.2f} "
        f"| {found['wire']:.0f} | {found['memory']:.0f} |",
        flush=True,
    )
    return found


def growth(backend, repeats):
    small, large = (measure(backend, 10, values, 0, repeats) for values in (MEDIUM, LARGE))
    time, memory = (large[key] / small[key] for key in ("all", "memory"))
    return f"Ten times the values, `{backend}`", f"{time:.1f}× the time, {memory:.1f}× the memory"


def masked_ratios():
    for sites, values, kinds in AGAINST_FLOWER:
        flower = measure("flower", sites, values)
        for kind in kinds:
            ratio = flower["all"] / measure(kind, sites, values, 0, 3)["all"]
            yield f"{sites} × {values / 1e6:g}M, {kind}", f"{ratio:.1f}× faster than Flower"
    stages, floor = measure("masked", 10, LARGE, 0, 3)["stages"], measure("floor", 10, LARGE, 0, 3)
    yield (
        "A site's masking, with its bound check",
        f"{(stages['upload'] + stages['bounds']) / floor['site']:.2f}× the floor",
    )
    yield growth("masked", 3)


def ckks_ratios():
    ours, flare = (measure(kind, 10, MEDIUM, 0, 3)["stages"] for kind in ("ckks", "flare"))
    ratio = flare["upload"] / (ours["upload"] + ours["bounds"])
    yield (
        "CKKS encryption, with quantising and tags",
        f"{ratio:.1f}× faster than at FLARE's settings",
    )
    yield growth("ckks", 3)


def digits_ratios():
    if not (DATA / "digits").is_dir():
        yield "A whole digits run", f"skipped: no data in {DATA}"
        return
    for method in ("copa", "fedavg"):
        seconds = seconds_by_backend(method)
        masked, ckks = (seconds[backend] / seconds["plain"] for backend in ("masked", "ckks"))
        yield (
            f"A whole digits run of `{method}`, against `plain`",
            f"{masked:.2f}× with `masked`, {ckks:.2f}× with `ckks`",
        )


def by_sites():
    """Draws the plot, and says where a site's time goes with the most sites."""
    figure = Figure((10, 3.7), layout="constrained")
    panels = {
        "site": "A site, CPU seconds",
        "coordinator": "The coordinator, CPU seconds",
        "wire": "On the wire, MB",
    }
    grid = figure.subplots(1, 3)
    for backend, colour in (("masked", "#1f6fb2"), ("ckks", "#d9730d")):
        for share, style in ((0, "o-"), (0.3, "s--")):
            runs = [measure(backend, sites, SMALL, int(share * sites)) for sites in ROSTERS]
            label = f"{backend}, {share:.0%} drop out" if share else backend
            for axes, (key, title) in zip(grid, panels.items(), strict=True):
                axes.loglog(ROSTERS, [run[key] for run in runs], style, color=colour, label=label)
                axes.set(title=title, xlabel="Sites, with 0.1M values each")
                axes.set_xticks(ROSTERS, map(str, ROSTERS))
                axes.set_xticks([], minor=True)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(OUT / "sites.png", dpi=100)
    largest = measure("masked", ROSTERS[-1], SMALL, 0)
    shares = (
        f"{stage} {seconds / largest['site']:.0%}" for stage, seconds in largest["stages"].items()
    )
    yield f"A site's time by phase, `masked` at {ROSTERS[-1]} sites", ", ".join(shares)
    yield "Plot", str(OUT / "sites.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parts = dict(zip(PARTS, (masked_ratios, ckks_ratios, by_sites, digits_ratios), strict=True))
    chosen = parser.parse_args().only
    OUT.mkdir(exist_ok=True)
    print(
        "| Sites × values | | Site, s | Coordinator, s | All, s | "
        "Upload, B a value | Wire, MB | Peak, MB |"
    )
    print("|---" * 8 + "|")
    ratios = [row for name in chosen for row in parts[name]()]
    print("\n| Comparison | Result |\n|---|---|")
    for row in ratios:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
