"""`metrics.json`: all that a run measured. The report is drawn from this alone."""

from typing import Any

import msgspec

from secure_fed.coordinator.diagnosis import not_learnt
from secure_fed.coordinator.progress import Progress
from secure_fed.plan.early_end import is_signed
from secure_fed.plan.plan import Plan
from secure_fed.plan.scores import Scores
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.privacy.preflight import warnings_with_noise
from secure_fed.protocols.wire import RunContext

FORMAT = 2
METRICS_FILE = "metrics.json"


def summarise(plan: Plan, context: RunContext, progress: Progress, source: str) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "run": context.run,
        "method": plan.method,
        "title": plan.declaration.title or plan.method,
        "backend": plan.aggregation.backend,
        "scored_on": source,
        "task": plan.data.task,
        "classes": plan.data.classes,
        **(progress.scores or Scores(0)).as_metrics(),
        "not_learnt": _not_learnt(plan, progress, source),
        "ended_early": progress.early_end is not None,
        "signed": is_signed(plan, progress.model_signatures),
        "seconds": sum(step.seconds for step in progress.steps),
        "rounds": [
            {"round": each.round, "notes": each.notes}
            | dict.fromkeys(plan.task.headline)
            | each.scores
            for each in progress.rounds
        ],
        "steps": msgspec.to_builtins(progress.steps),
        "sums": [{"step": s.name, "meaning": s.meaning, "values": s.size} for s in plan.steps],
        "warnings": list(warnings_with_noise(plan)),
        **_privacy(plan),
        "study_digest": context.study.hex(),
        "study": plan.settings,
    }


def _not_learnt(plan: Plan, progress: Progress, source: str) -> str | None:
    if source != "held-out rows":
        return not_learnt(plan, progress.scores)
    is_adapted = any(each.notes.get("adapted") for each in progress.rounds)
    if is_adapted and not plan.private_target:
        return None  # a head that suits the target may do badly on the sites' own rows
    return not_learnt(plan, progress.scores, noised=plan.private)


def _privacy(plan: Plan) -> dict[str, Any]:
    """Each site's plan, which follows from the study. A site that missed rounds spent less."""
    if not plan.private:
        return {"epsilon": None, "delta": None, "privacy": None}
    plans = {site: plan_privacy(plan, site) for site in plan.sites}
    return {
        "epsilon": max(own.epsilon for own in plans.values()),
        "epsilon_if_all_collude": max(own.epsilon_alone for own in plans.values()),
        "delta": plan.privacy.delta,
        "unit": plan.unit,
        "noise": plan.privacy.noise,
        "privacy": {site: own.summary() for site, own in plans.items()},
    }
