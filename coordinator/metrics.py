"""`metrics.json`: all that a run measured. The report is drawn from this alone."""

from typing import Any

import msgspec

from secure_fed.coordinator.checkpoint import Progress
from secure_fed.coordinator.dataset import ScoreSource
from secure_fed.protocols.wire import RunContext
from secure_fed.schedule import steps_of
from secure_fed.schema.settings import Settings

FORMAT = 1
METRICS_FILE = "metrics.json"


def summarise(
    settings: Settings, context: RunContext, progress: Progress, source: ScoreSource
) -> dict[str, Any]:
    scores = progress.scores
    return {
        "format": FORMAT,
        "run": context.run,
        "method": settings.method,
        "backend": settings.aggregation.backend,
        "scored_on": source,
        "scored_rows": scores.rows if scores else 0,
        "accuracy": scores.accuracy if scores else None,
        "auc": scores.auc if scores else None,
        "balanced_accuracy": scores.balanced_accuracy if scores else None,
        "calibration_error": scores.calibration_error if scores else None,
        "calibration": scores.calibration if scores else [],
        "classes": settings.data.classes,
        "confusion": scores.confusion if scores else None,
        "seconds": sum(step.seconds for step in progress.steps),
        "rounds": msgspec.to_builtins(progress.rounds),
        "steps": msgspec.to_builtins(progress.steps),
        "sums": [
            {
                "step": step.name,
                "meaning": step.meaning,
                "values": sum(segment.size for segment in step.by_group or step.segments),
            }
            for step in steps_of(settings)
        ],
        **_privacy(settings),
        "study_digest": context.study.hex(),
        "study": settings.agreed(),
    }


def _privacy(settings: Settings) -> dict[str, Any]:
    """Each site's plan, which follows from the study. A site that missed rounds spent less."""
    if not settings.private:
        return {"epsilon": None, "delta": None, "privacy": None}
    from secure_fed.privacy.accounting import plan_privacy

    plans = {site: plan_privacy(settings, site) for site in settings.sites}
    return {
        "epsilon": max(plan.epsilon for plan in plans.values()),
        "delta": settings.privacy.delta,
        "privacy": {site: plan.summary() for site, plan in plans.items()},
    }
