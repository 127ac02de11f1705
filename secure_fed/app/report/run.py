"""`report.html` for one run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from secure_fed.app.report import plots, results, scores, target
from secure_fed.app.report.page import plotting, write_page
from secure_fed.protocols.backends import BACKENDS

REPORT_FILE = "report.html"


def write_report(metrics: Mapping[str, Any], path: Path) -> None:
    rounds, classes, study = metrics["rounds"], metrics["classes"], metrics["study"]
    figures = {}
    with plotting():
        scored = scores.shown(metrics, study["data"])
        if measured := [entry for entry in rounds if "domain_gap" in entry["notes"]]:
            figures["gap"] = plots.domain_gap(measured, classes)
        own, on_target = results.shown(metrics), target.shown(metrics)
    write_page(
        "run.html",
        path,
        metrics=metrics,
        study=study,
        method=metrics["title"],
        backend=BACKENDS[metrics["backend"]],
        figures=figures,
        scores=scored,
        results=own,
        problems=metrics.get("problems", ()),
        target=on_target,
        headline=results.headline_of(metrics),
        costs=step_costs(metrics),
        troubled=[step for step in metrics["steps"] if step["dropouts"] or step["failure"]],
        undone=[entry for entry in rounds if "target_step_undone" in entry["notes"]],
    )


def step_costs(metrics: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each kind of step, totalled over the rounds."""
    sums = {entry["step"]: entry for entry in metrics["sums"]}
    costs = []
    for name in dict.fromkeys(step["name"] for step in metrics["steps"]):
        steps = [step for step in metrics["steps"] if step["name"] == name]
        opened = [step for step in steps if step["survivors"]]
        totals = {k: sum(step[k] for step in steps) for k in ("seconds", "bytes_up", "bytes_down")}
        smallest = min((s["smallest_group"] or s["survivors"] for s in opened), default=None)
        costs.append(
            {"name": name, "sum": sums.get(name), "opened": len(opened), "smallest": smallest}
            | totals
        )
    return costs
