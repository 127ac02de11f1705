"""Report on a finished run, in `report.html` and in a few lines for the terminal."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from secure_fed.coordinator.metrics import RunMetrics
from secure_fed.plan.plan import Plan
from secure_fed.reports import plots, results, scores, target
from secure_fed.reports.document import Bullets
from secure_fed.reports.overlays import coordinators_overlays
from secure_fed.reports.page import write_page
from secure_fed.reports.risks import Page, risks_for
from secure_fed.reports.windows import coordinators_windows


def write_report(plan: Plan, metrics: RunMetrics, path: Path) -> None:
    """Write the coordinator's report on a run."""
    measured = [entry for entry in metrics.rounds if "domain_gap" in entry.notes]
    overlays = coordinators_overlays(plan, path.parent) if metrics.has_model else None
    windows = coordinators_windows(plan, path.parent) if metrics.has_model else None
    with plots.plotting():
        write_page(
            "run.html",
            path,
            mode=0o600 if overlays or windows else 0o666,
            overlays=overlays,
            windows=windows,
            metrics=metrics,
            study=metrics.study,
            backend=plan.backend(),
            gap=measured and plots.domain_gap(measured, metrics.classes),
            scores=scores.shown(metrics.scores, metrics.study["data"], metrics.rounds),
            results=results.as_document(metrics.results),
            headline=results.headline_of(metrics.results),
            target=target.shown(metrics),
            costs=list(_step_costs(metrics)),
            troubled=[step for step in metrics.steps if step.dropouts or step.failure],
            undone=[entry for entry in metrics.rounds if "target_step_undone" in entry.notes],
            risks=Bullets(risks_for(Page.RUN_REPORT, plan)),
        )


def summary(metrics: RunMetrics) -> list[str]:
    """Return the run's chief scores and its privacy loss, as lines for a terminal."""
    lines = scores.summary(metrics.task, metrics.scores, f"the {metrics.scored_on}")
    lines += target.summary(metrics)
    if metrics.epsilon is not None:
        spent = f"ε = {metrics.epsilon:.3g}, δ = {metrics.delta:g}"
        lines.append(f"Each site spent at most {spent}, from a throwaway budget.")
    return lines


def _step_costs(metrics: RunMetrics) -> Iterator[dict[str, Any]]:
    """Yield the time and the bytes of each step, totalled over the rounds."""
    sums = {entry.step: entry for entry in metrics.sums}
    for name in dict.fromkeys(step.name for step in metrics.steps):
        steps = [step for step in metrics.steps if step.name == name]
        cohorts = [step.smallest_group or step.survivors for step in steps if step.survivors]
        yield {
            "name": name,
            "sum": sums.get(name),
            "opened": len(cohorts),
            "smallest": min(cohorts, default=None),
            **{k: sum(getattr(s, k) for s in steps) for k in ("seconds", "bytes_up", "bytes_down")},
        }
