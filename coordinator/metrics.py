"""Build and read `metrics.json`, which holds all that a run measured."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from secure_fed.coordinator.diagnosis import not_learnt
from secure_fed.coordinator.progress import Progress, RoundRecord, StepRecord
from secure_fed.errors import InputError
from secure_fed.plan.early_end import is_signed
from secure_fed.plan.plan import Plan
from secure_fed.plan.results import Result
from secure_fed.plan.scores import TITLES, Scores
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.privacy.preflight import warnings_with_noise
from secure_fed.protocols.wire import RunContext
from secure_fed.storage import read_json
from secure_fed.tasks import task_named
from secure_fed.upgrade.metrics import upgraded_metrics

FORMAT = 2
METRICS_FILE = "metrics.json"


class SitePrivacy(Struct, frozen=True, kw_only=True):
    """The privacy loss that the study plans for a site. A site that missed rounds spent less."""

    epsilon: float
    epsilon_if_all_collude: float | None = None
    delta: float
    releases: list[dict[str, Any]]


class SumMeaning(Struct, frozen=True):
    """What one step of the plan sums, and how many values that is."""

    step: str
    meaning: str
    values: int


class RunMetrics(Struct, frozen=True, kw_only=True):
    """The contents of a run's `metrics.json`. A key with a default may be absent from the file."""

    format: int = FORMAT
    run: str
    method: str
    title: str = ""
    backend: str
    scored_on: str
    task: str | None = None
    classes: Sequence[str]
    scores: Scores
    not_learnt: str | None = None
    ended_early: bool = False
    signed: bool = False
    seconds: float
    rounds: list[RoundRecord]
    steps: list[StepRecord]
    sums: list[SumMeaning]
    warnings: Sequence[str] = ()
    epsilon: float | None = None
    epsilon_if_all_collude: float | None = None
    delta: float | None = None
    unit: str | None = None
    noise: str | None = None
    privacy: dict[str, SitePrivacy] | None = None
    study_digest: str
    study: dict[str, Any]
    has_model: bool = False
    results: Sequence[Result] = ()
    problems: Sequence[str] = ()

    @classmethod
    def read(cls, path: Path) -> "RunMetrics":
        """Read a `metrics.json`. Raises `InputError` if the file is damaged."""
        return cls.of(read_json(path, FORMAT), path)

    @classmethod
    def of(cls, stored: dict[str, Any], path: Path) -> "RunMetrics":
        """Return the record for the contents of the file at `path`."""
        try:
            keys = upgraded_metrics(stored)
            rounds = [
                each | {"scores": {n: each[n] for n in each if n in TITLES and each[n] is not None}}
                for each in keys["rounds"]
            ]
            return msgspec.convert(keys | {"scores": scores_in(keys), "rounds": rounds}, cls)
        except (msgspec.ValidationError, LookupError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged; restore it from a backup") from None

    def as_json(self) -> dict[str, Any]:
        """Return the keys of the file, in which each score stands beside the other keys."""
        keys, unscored = asdict(self), dict.fromkeys(task_named(self.task).headline)
        keys |= keys.pop("scores").as_metrics()
        keys |= {name: msgspec.to_builtins(keys[name]) for name in ("steps", "sums", "results")}
        keys["rounds"] = [
            {"round": each.round, "notes": each.notes} | unscored | each.scores
            for each in self.rounds
        ]
        if self.privacy:
            keys["privacy"] = {site: asdict(own) for site, own in self.privacy.items()}
        else:
            del keys["epsilon_if_all_collude"], keys["unit"], keys["noise"]
        return keys


def scores_in(keys: Mapping[str, Any]) -> Scores:
    """Read the scores among the keys of a run's or an evaluation's `metrics.json`."""
    by_label = {name: scores_in(own) for name, own in keys.get("by_label", {}).items()}
    return msgspec.convert({**keys, "rows": keys["scored_rows"], "by_label": by_label}, Scores)


def summarise(plan: Plan, context: RunContext, progress: Progress, source: str) -> dict[str, Any]:
    """Return the keys of `metrics.json`. `source` names the rows that the model was scored on."""
    plans = {site: plan_privacy(plan, site) for site in plan.sites if plan.private}
    return RunMetrics(
        run=context.run,
        method=plan.method,
        title=plan.declaration.title or plan.method,
        backend=plan.aggregation.backend,
        scored_on=source,
        task=plan.data.task,
        classes=plan.data.classes,
        scores=progress.scores or Scores(0),
        not_learnt=_not_learnt(plan, progress, source),
        ended_early=progress.early_end is not None,
        signed=is_signed(plan, progress.model_signatures),
        seconds=sum(step.seconds for step in progress.steps),
        rounds=progress.rounds,
        steps=progress.steps,
        sums=[SumMeaning(step.name, step.meaning, step.size) for step in plan.steps],
        warnings=list(warnings_with_noise(plan)),
        epsilon=max((own.epsilon for own in plans.values()), default=None),
        epsilon_if_all_collude=max((own.epsilon_alone for own in plans.values()), default=None),
        delta=plan.privacy.delta if plans else None,
        unit=plan.unit,
        noise=plan.privacy.noise,
        privacy={site: SitePrivacy(**own.summary()) for site, own in plans.items()} or None,
        study_digest=context.study.hex(),
        study=dict(plan.settings),
    ).as_json()


def _not_learnt(plan: Plan, progress: Progress, source: str) -> str | None:
    if source != "held-out rows":
        return not_learnt(plan, progress.scores)
    return not_learnt(plan, progress.scores, noised=plan.private)
