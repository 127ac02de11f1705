"""Measure the secure sum against its baselines, print the tables, and draw the plot."""

import argparse
import json
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.speed.whole_run import seconds_by_backend
from benchmarks.studies import DATA

HERE = Path(__file__).parent
OUT = HERE.parent / "out"
PEERS = {"flower": ["flwr==1.42.0"], "fate": ["fate-utils==0.1.0", "numpy<2"]}
LARGE, MEDIUM, SMALL = 11_200_000, 1_120_000, 100_000
ROSTERS = (4, 16, 64, 256)
REPEATS = 3
BASELINES = ("flower", "fate", "floor", "primitives")
MASKED = (
    "masked, all needed",
    "masked, 16 bits, all needed",
    "masked, all needed, later",
    "masked",
)
PARTS = ("masked", "ckks", "sites", "digits")
LEFT_OUT = """
Flower signs nothing and checks no total. Its messages are not serialised, and no strategy runs.
FATE signs nothing, checks no bound and no total, and survives no dropout. Nothing is serialised.
The floor is each site's keystream for each peer, at 32 bits: no key is agreed, and nothing added.
"primitives" adds a signature check and a key agreement for each peer, and SHA-256 of each upload
at both ends. It rounds, adds and tags nothing, so our first sum at 32 bits cannot be faster."""


@cache
def python_of(peer):
    """A peer's pins conflict with ours, so it gets a venv of its own."""
    venv = OUT / f"{peer}-venv"
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", *PEERS[peer]], check=True)
        (venv / "installed").touch()
    return venv / "bin/python"


def run_once(kind, sites, values, dropouts):
    """One sum, in a process of its own and on one core, since the peers use no more."""
    command = [sys.executable, "-m", "benchmarks.speed.ours", kind, sites, values, dropouts]
    if kind in PEERS:
        command = [python_of(kind), HERE / f"{kind}.py", sites, values]
    environment = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "OPENBLAS_NUM_THREADS": "1"}
    pin = partial(os.sched_setaffinity, 0, {max(os.sched_getaffinity(0))})
    output = subprocess.check_output(list(map(str, command)), env=environment, preexec_fn=pin)
    return json.loads(output)


@cache
def compare(kinds, sites, values, dropouts=0, repeats=REPEATS):
    """Each kind's fastest run. They take turns, so that drift cancels. Prints a row for each."""
    turns = [[run_once(kind, sites, values, dropouts) for kind in kinds] for _ in range(repeats)]
    fastest = (min(runs, key=lambda run: run["all"]) for runs in zip(*turns, strict=True))
    by_kind = dict(zip(kinds, fastest, strict=True))
    gone = f", {dropouts} drop out" if dropouts else ""
    for kind, found in by_kind.items():
        print(
            f"| {sites} × {values / 1e6:g}M{gone} | {kind} | {found['site']:.3f} "
            f"| {found['coordinator']:.2f} | {found['all']:.2f} | {found['upload']:.2f} "
            f"| {found['wire']:.0f} | {found['memory']:.0f} |",
            flush=True,
        )
    return by_kind


def measure(kind, sites, values, dropouts=0, repeats=1):
    return compare((kind,), sites, values, dropouts, repeats)[kind]


def growth(backend):
    small, large = (measure(backend, 10, values, 0, REPEATS) for values in (MEDIUM, LARGE))
    time, memory = (large[key] / small[key] for key in ("all", "memory"))
    return f"Ten times the values, `{backend}`", f"{time:.1f}× the time, {memory:.1f}× the memory"


def masked_ratios():
    for sites, values in ((10, LARGE), (50, SMALL)):
        runs, size = compare(BASELINES + MASKED, sites, values), f"{sites} × {values / 1e6:g}M"
        flower, fate, floor, primitives = (runs[kind]["all"] for kind in BASELINES)
        for kind in MASKED:
            own = runs[kind]["all"]
            ratios = f"{flower / own:.1f}× as fast as Flower, {fate / own:.1f}× as fast as FATE"
            against_floor = "" if "16 bits" in kind else f", {own / floor:.1f}× the floor's time"
            yield f"{size}, {kind}", ratios + against_floor
        yield f"{size}, the primitives alone", f"{fate / primitives:.1f}× as fast as FATE"
    yield growth("masked")


def ckks_ratios():
    ours, flare = (measure(kind, 10, MEDIUM, 0, REPEATS)["stages"] for kind in ("ckks", "flare"))
    ratio = flare["upload"] / (ours["upload"] + ours["bounds"])
    yield (
        "CKKS encryption, with quantising and tags",
        f"{ratio:.1f}× faster than at FLARE's settings",
    )
    yield growth("ckks")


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
    if "masked" in chosen:
        print(LEFT_OUT)


if __name__ == "__main__":
    main()
