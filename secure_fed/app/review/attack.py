"""`secure-fed attack` runs the attacks on a study, and writes a report on them."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secure_fed.data.rows import as_input
from secure_fed.errors import InputError
from secure_fed.meter import say
from secure_fed.plan.analysis import Analysis
from secure_fed.plan.plan import Plan
from secure_fed.reports.page import REPORT_FILE, write_page
from secure_fed.reports.plots import canvas, embed, embed_pixels, plotting
from secure_fed.storage import is_unused, write_bytes
from secure_fed.text import duration
from secure_fed.threat_models.finding import Finding
from secure_fed.threat_models.lab import Lab
from secure_fed.threat_models.repeated_sums import SumsLab
from secure_fed.threat_models.suite import EXPERIMENTS, WITHOUT_A_NETWORK

FORMAT = 1
ATTACKS_FILE = "attacks.json"
_SHOWN = 12


@contextmanager
def _sites_hushed() -> Iterator[None]:
    """Silence the sites' warnings about attacks that they refuse, since the findings list them."""
    logger = logging.getLogger("secure_fed")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def verdict(finding: Finding) -> str:
    """Say in a few words whether the attack worked against the study's protections."""
    found = finding.as_json()
    if found["defended_succeeded"]:
        defence = found["stopped_by"]
        return f"SUCCEEDS; {f'stopped by {defence}' if defence else 'no setting tried stops it'}"
    if not found["control_succeeded"]:
        return "proves nothing: its control failed too"
    chance, score = 0.5 if finding.measure == "AUC" else 0, finding.defended.score
    if score > (chance + finding.needed) / 2:
        return f"falls short, but still leaks ({score:.2f})"
    return "stopped"


def run_attacks(plan: Plan, out: Path) -> list[Finding]:
    """Run every attack that applies to the plan, and write the findings and a report to `out`."""
    if not is_unused(out):
        raise InputError(f"{out} already exists; choose another --out")
    lab = SumsLab(plan) if isinstance(plan.declaration, Analysis) else Lab(plan)
    findings, started = [], time.monotonic()
    experiments: Sequence[Callable[[Any], Iterable[Finding]]] = (
        EXPERIMENTS if isinstance(lab, Lab) else WITHOUT_A_NETWORK
    )
    for caveat in lab.caveats if isinstance(lab, Lab) else ():
        say(caveat)
    out.mkdir(0o700, parents=True, exist_ok=True)
    with _sites_hushed():
        for number, experiment in enumerate(experiments, 1):
            for finding in experiment(lab):
                findings.append(finding)
                left = (time.monotonic() - started) * (len(experiments) / number - 1)
                clock = f"{number}/{len(experiments)}, about {duration(left)} left"
                say(f"[{clock}] {finding.name}: {verdict(finding)}")
            listed = [{"format": FORMAT} | finding.as_json() for finding in findings]
            write_bytes(out / ATTACKS_FILE, json.dumps(listed, indent=2).encode() + b"\n")
    with plotting():
        shown = [
            {"finding": f, "verdict": verdict(f), "rows": _rows(f), "roc": _roc(f)}
            for f in findings
        ]
    write_page("attacks.html", out / REPORT_FILE, mode=0o600, lab=lab, shown=shown)
    return findings


def _rows(finding: Finding) -> dict[str, str | list[list[str]]]:
    """Return the real and the reconstructed rows: as pictures, or as a table's scaled features."""
    if finding.originals is None:
        return {}
    sets = {"The real rows": as_input(finding.originals)}
    sets |= {t.against: t.rebuilt for t in finding.trials.values() if t.rebuilt is not None}
    if finding.originals.ndim == 2:
        return {
            k: [[f"{v:.2f}" for v in row[:15]] for row in x[:2].tolist()] for k, x in sets.items()
        }
    return {name: _strip(images[:_SHOWN]) for name, images in sets.items()}


def _strip(images: Tensor) -> str:
    framed = torch.nn.functional.pad(images.expand(-1, 3, -1, -1), (0, 2), value=1)
    pixels = ((torch.cat(list(framed), dim=2) + 1) * 127.5).clamp(0, 255).byte().permute(1, 2, 0)
    return embed_pixels(pixels.numpy(), 56)


def _roc(finding: Finding) -> str | None:
    curves = {trial.against: trial.roc for trial in finding.trials.values() if trial.roc}
    if not curves:
        return None
    (figure, axes), floor = canvas(6.6, 3.2), 5e-3
    for width, (name, (false, true)) in zip((4, 2, 2), curves.items(), strict=False):
        axes.loglog(*np.maximum(floor, [false, true]), label=name, linewidth=width)
    axes.loglog([floor, 1], [floor, 1], ":", color="black", linewidth=1, label="chance")
    axes.set(xlabel="False positive rate", ylabel="True positive rate")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    figure.legend(loc="outside right upper")
    return embed(figure)
