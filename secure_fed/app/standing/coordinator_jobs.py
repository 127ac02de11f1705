"""The jobs that `serve` runs, each in a process of its own. Its fork server imports this module."""

from typing import Any

import tomlkit

from secure_fed.app import logs
from secure_fed.app.progress import Display
from secure_fed.app.runs import reported
from secure_fed.app.standing.warm import warm_up
from secure_fed.consortium import studies
from secure_fed.consortium.studies import RUN_FOLDER, Outline
from secure_fed.coordinator.metrics import METRICS_FILE, RunMetrics
from secure_fed.coordinator.service import CoordinatorService, CoordinatorSetup
from secure_fed.coordinator.standing.keys import HeldDataset
from secure_fed.coordinator.standing.supervisor import CoordinatorJob, RunEnding
from secure_fed.errors import InputError
from secure_fed.plan.plan import Plan
from secure_fed.reports.approval import summary_of
from secure_fed.reports.page import write_page
from secure_fed.storage import MODEL_FILE, SIGNED_MODEL_FILE, sha256_of, write_bytes
from secure_fed.study import roster
from secure_fed.study.study import Study
from secure_fed.transport.rpc.frames import Deadlines


def examine(job: CoordinatorJob) -> tuple[Outline, Deadlines]:
    """Check that the coordinator could run a proposal, before any site is asked."""
    shared, plan, _ = _prepared(job)
    folder = job.keys.folder_of(job.id)
    write_page("plan_sections.html", folder / studies.PLAN_PAGE, document=summary_of(plan))
    write_bytes(folder / studies.STUDY_FILE, tomlkit.dumps(shared.as_written).encode())
    return Outline.of(plan, None), roster.deadlines(plan.deployment)


def conduct(job: CoordinatorJob) -> RunEnding:
    """Run a study from wherever it stands, as `secure-fed coordinator --resume` does."""
    _, plan, service = _prepared(job)
    out = job.keys.folder_of(job.id) / RUN_FOLDER
    unserved = service.run(Display(plan, as_log=True))
    problems = list(RunMetrics.read(out / METRICS_FILE).problems)
    try:
        reported(plan, out)
    except InputError as error:
        problems = list(error.problems)
    return RunEnding(problems, unserved)


def _prepared(job: CoordinatorJob) -> tuple[Study, Plan, CoordinatorService]:
    logs.configure(logs.LogFormat.JSON if job.as_json else logs.LogFormat.TEXT)
    keys = job.keys
    shared = studies.compile_proposal(job.study, job.consortium, keys.plugins)
    own: dict[str, Any] = {"device": keys.device, "precision": keys.precision}
    held = _held_datasets(job, shared)
    for section, dataset in held.items():
        own |= {f"{section}.path": str(dataset.path), "data.encoding": dataset.encoding}
    if start := shared.compiled.settings.model.start:
        own["model.start_from"] = _start_model(job, start.sha256)
    plan = studies.with_local_keys(shared, own, keys.weights).compiled.plan
    out, spool = keys.folder_of(job.id) / RUN_FOLDER, keys.limits.spool_mb * 10**6
    try:
        setup = CoordinatorSetup(keys.identity, out, job.socket, spool, resume=True, run=job.id)
        return shared, plan, CoordinatorService(plan, setup)
    except InputError as error:
        if not any(dataset.private for dataset in held.values()):
            raise
        logs.log.error("%s", error, extra={"event": "error"})
        raise InputError(
            "it cannot be run on that private data set; its log here says why"
        ) from None


def _held_datasets(job: CoordinatorJob, study: Study) -> dict[str, HeldDataset]:
    """Find the coordinator's data sets that a study names, if it uses them as they allow."""
    known, target, held = job.keys.datasets, study.compiled.settings.target, {}
    for section, name in (("target", job.study.target), ("evaluation", job.study.evaluation)):
        if name is None:
            continue
        if name not in known:
            raise InputError(
                f"{section}.data is {name}, and the coordinator has no such data set; it has "
                f"{', '.join(known) or 'none'}"
            )
        held[section] = known[name]
    if dataset := held.get("target"):
        if dataset.private and not (target and target.private and not target.unseen):
            raise InputError(
                f"{job.study.target} is private; set target.private, and not target.unseen"
            )
        if target and target.share and not dataset.may_share:
            raise InputError(f"{job.study.target} may not be sent to sites; remove target.share")
    return held


def _start_model(job: CoordinatorJob, sha256: str) -> str:
    runs = job.keys.state / "studies"
    made = (f for n in (MODEL_FILE, SIGNED_MODEL_FILE) for f in runs.glob(f"*/{RUN_FOLDER}/{n}"))
    for path in (*job.keys.weights, *sorted(made, key=lambda file: -file.stat().st_mtime)):
        if path.is_file() and sha256_of(path) == sha256:
            return str(path)
    raise InputError(
        "the start model is no result of this coordinator; have its file listed under weights in "
        "serve.toml"
    )


warm_up()
