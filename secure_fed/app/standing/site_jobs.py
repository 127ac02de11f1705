"""The jobs that a node runs, each in a process of its own. Its fork server imports this module."""

from pathlib import Path

import msgspec
import tomlkit

from secure_fed.app import logs
from secure_fed.app.deployment.addresses import route_of
from secure_fed.app.deployment.leaving import withdraw_site
from secure_fed.app.standing.warm import warm_up
from secure_fed.clients.agent import Agent, SiteSetup, charge_for
from secure_fed.clients.budget import Budget
from secure_fed.clients.dataset import load_site_data
from secure_fed.clients.ending import read_ending
from secure_fed.clients.identity_store import BUDGET_FILE
from secure_fed.clients.node.items import StudySettings
from secure_fed.clients.node.supervisor import SiteJob
from secure_fed.clients.policy import Policy, load_policy, refuse_emptied
from secure_fed.clients.withdrawal import Withdrawn
from secure_fed.consortium import studies
from secure_fed.consortium.proposals import ProposalError, RefusalCode
from secure_fed.consortium.studies import RUN_FOLDER, Outline
from secure_fed.errors import CellError, InputError, SecureFedError
from secure_fed.learning.feature_store import FEATURES_FILE, keeping_features
from secure_fed.plan.plan import Plan
from secure_fed.reports.approval import summary_of
from secure_fed.reports.document import as_lines
from secure_fed.reports.page import write_page
from secure_fed.reports.site import write_site_pages
from secure_fed.reports.wording import columns_used
from secure_fed.runtime.readiness import needs_trial
from secure_fed.storage import write_bytes
from secure_fed.study import roster
from secure_fed.study.study import Study

_MOST_LINES = 200


class _Prepared:
    """A proposal, compiled with this site's own settings."""

    def __init__(self, job: SiteJob) -> None:
        logs.configure(logs.LogFormat.JSON if job.as_json else logs.LogFormat.TEXT)
        keys, name = job.keys, job.study.datasets[job.site]
        refuse_emptied(keys.policy)
        policy: Policy = load_policy(keys.policy)
        allowed = [*policy.plugins, *(policy.methods or ())]
        self.shared: Study = studies.compile_proposal(job.study, job.consortium, allowed)
        dataset, site = keys.datasets[name], f'sites."{job.site}"'
        own = {
            "device": keys.device,
            "precision": keys.precision,
            "privacy.physical_batch_size": keys.physical_batch_size,
            f"{site}.encoding": dataset.encoding,
            f"{site}.layout": dataset.layout.model_dump(exclude_none=True) or None,
        }
        self.plan: Plan = studies.with_local_keys(self.shared, own, keys.weights).compiled.plan
        self.folder: Path = keys.folder_of(job.id)
        self.setup = SiteSetup(
            identity=keys.identity,
            data=dataset.path,
            out=self.folder / RUN_FOLDER,
            route=route_of(keys.coordinator, keys.proxy),
            policy=policy,
            dataset=name,
            policy_file=keys.policy,
            run=job.id,
            uncapped=keys.uncapped,
        )


def review(job: SiteJob) -> Outline:
    """Check a proposal against the policy, the budget and this machine. It reads no data."""
    prepared = _Prepared(job)
    plan, setup, folder = prepared.plan, prepared.setup, prepared.folder
    code = RefusalCode.POLICY
    try:
        roster.check_deployable(plan)
        setup.policy.check(plan)
        setup.policy.check_privacy(plan, job.site)
        code = RefusalCode.BUDGET
        charge = charge_for(plan, job.site, setup.dataset, setup.out, "")
        Budget(setup.identity / BUDGET_FILE, setup.uncapped).check(charge)
    except InputError as error:
        raise ProposalError(code, *map(_for_a_node, error.problems)) from None
    Agent(plan, setup)
    document = summary_of(plan, job.site)
    settings = StudySettings(plan.settings, [*columns_used(plan), *plan.data.label_columns])
    write_page("plan_sections.html", folder / studies.PLAN_PAGE, document=document)
    write_bytes(folder / studies.PLAN_TEXT, "\n".join(as_lines(document)).encode())
    write_bytes(folder / studies.SETTINGS_FILE, msgspec.json.encode(settings))
    write_bytes(folder / studies.STUDY_FILE, tomlkit.dumps(prepared.shared.as_written).encode())
    return Outline.of(plan, job.site)


def _for_a_node(problem: str) -> str:
    """Reword a fix that names an option of the `site` command."""
    if "give --dataset" in problem:
        fix = "cap it with `secure-fed budget`, or set capped = false for it in node.toml"
        return f"{problem.partition(';')[0]}; {fix}"
    return problem.replace("the --policy file", "the node's policy file")


def check_data(job: SiteJob) -> list[tuple[str, bool]]:
    """Read the site's data as the run would, and return lines on it for the site alone."""
    prepared, lines = _Prepared(job), list[tuple[str, bool]]()
    plan, path = prepared.plan, prepared.setup.data
    try:
        data = load_site_data(plan, job.site, path, lambda *line: lines.append(line))
    except InputError as error:  # whoever sees the console may not be allowed to see a cell
        text = error.discreet if isinstance(error, CellError) else str(error)
        raise InputError(text.replace(str(path), f"the file {path.name}")) from None
    rows, declared = len(data.train) + len(data.held_out), plan.sites[job.site].rows
    is_far = plan.unit == "row" and not declared / 2 <= rows <= declared * 2
    first = f"{rows:,} rows were read, and the study declares {declared:,} {plan.unit}s", is_far
    if needs_trial(plan):
        from secure_fed.runtime.rehearsal import check_bounds  # it imports torch

        lines.append((check_bounds(plan, job.site, data.train), False))
    return [first, *sorted(lines, key=lambda line: not line[1])[:_MOST_LINES]]


def take_part(job: SiteJob) -> list[str]:
    """Take part in an approved run, as `secure-fed site` does. Returns what the run lacks."""
    prepared = _Prepared(job)
    plan, out = prepared.plan, prepared.setup.out
    agent, most_bytes = Agent(plan, prepared.setup), job.keys.feature_cache_mb * 10**6
    with keeping_features(job.keys.state / FEATURES_FILE, most_bytes, job.study.datasets[job.site]):
        try:
            rows = agent.run(approve=lambda: None)
        except Withdrawn:
            raise SecureFedError("this site has withdrawn") from None
        write_site_pages(plan, job.site, out, rows)
    return read_ending(out, plan).problems


def leave(job: SiteJob) -> None:
    """Give the run notice of this site's withdrawal, as `secure-fed withdraw` does."""
    logs.configure(logs.LogFormat.JSON if job.as_json else logs.LogFormat.TEXT)
    keys = job.keys
    out = keys.folder_of(job.id) / RUN_FOLDER
    withdraw_site(out, keys.identity, None, keys.coordinator, keys.proxy)


warm_up()
