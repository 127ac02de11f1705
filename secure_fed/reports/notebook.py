"""Show a finished run in a notebook. A notebook keeps its output, so this holds nobody's rows."""

from pathlib import Path

from secure_fed.coordinator.metrics import RunMetrics
from secure_fed.reports import plots, results, scores
from secure_fed.reports.page import REPORT_FILE, render
from secure_fed.reports.run import summary


def as_html(metrics: RunMetrics, folder: Path) -> str:
    """Return the run's chief figures as a fragment of HTML, in which users' text is escaped."""
    with plots.plotting():
        return render(
            "notebook.html",
            metrics=metrics,
            lines=summary(metrics),
            figures=scores.shown(metrics.scores, metrics.study["data"], metrics.rounds)["figures"],
            results=results.as_document(metrics.results),
            report=folder / REPORT_FILE,
        )
