"""Declare the commands of a deployment, from making an identity to withdrawing from a run."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secure_fed.app import logs
from secure_fed.app.options import AsJson, Overrides, StudyFile, print_json, study_from
from secure_fed.errors import InputError

if TYPE_CHECKING:
    from secure_fed.clients.policy import Policy
    from secure_fed.plan.plan import Plan

_LOOPBACK = "127.0.0.1:8443"

IdentityFolder = Annotated[Path, typer.Option(metavar="DIR", help="This party's identity.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="This party's folder for this one run.")]
Listen = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="0.0.0.0:8443 lets other machines connect.")
]
Spool = Annotated[int, typer.Option(min=1, help="Disk for uploads that wait their turn, in MB.")]
Proxy = Annotated[
    str | None,
    typer.Option(
        metavar="[USER@]HOST:PORT",
        help="An HTTP proxy. Its password is $SECURE_FED_PROXY_PASSWORD.",
    ),
]
Metrics = Annotated[
    str | None,
    typer.Option(
        metavar="[HOST:]PORT", help="Serve the status to Prometheus, by default on loopback."
    ),
]
PartyFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The party's --out.")]
PolicyFile = Annotated[Path | None, typer.Option(metavar="FILE", help="This site's own limits.")]
Dataset = Annotated[str | None, typer.Option(metavar="NAME", help="The data set to charge.")]
Log = Annotated[logs.LogFormat, typer.Option(help="The form of the log on stderr.")]
By = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Who decided, for a node's log. [default: your login]"),
]
_DATA = typer.Option(metavar="PATH", help="This site's data.")
_COORDINATOR = typer.Option(metavar="HOST:PORT", help="Where the coordinator listens.")


def identity(
    name: Annotated[str, typer.Argument(help="The site's name in the study, or: coordinator")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the keys.")],
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long it is valid.")] = 730,
) -> None:
    """Make a party's private keys and its public card."""
    from secure_fed.study.checks import SITE_NAME
    from secure_fed.study.identities import create_identity

    if not SITE_NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a party; use letters, digits, dots and hyphens")
    card, path = create_identity(name, out, days)
    print(f"Fingerprint: {card.fingerprint}  (valid until {card.expires:%Y-%m-%d})")
    print(f"Send {path} to whoever keeps the study. All else in {out} stays here.")


def enroll(
    study: StudyFile,
    cards: Annotated[
        list[Path] | None, typer.Argument(metavar="[CARD...]", help="NAME.card files.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Change what is pinned.")] = False,
) -> None:
    """Pin parties' cards in a study, and any model that it starts from."""
    from secure_fed.app.deployment.enrolment import enrol

    print(*enrol(study, cards or [], replace=replace), sep="\n")


def doctor(
    study: StudyFile,
    identity: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="This party's identity. Without it, --data is checked."),
    ] = None,
    site: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Whose data it is, if there is no --identity."),
    ] = None,
    out: Out = Path(),
    data: Annotated[Path | None, _DATA] = None,
    coordinator: Annotated[str | None, _COORDINATOR] = None,
    proxy: Proxy = None,
    policy: PolicyFile = None,
    dataset: Dataset = None,
    listen: Listen = _LOOPBACK,
    spool_mb: Spool = 4000,
    overrides: Overrides = None,
) -> None:
    """Check, before a run, all that a site or the coordinator will need."""
    from secure_fed.app.deployment.addresses import address_of, route_of

    if identity is None and (data is None or coordinator):
        raise InputError("give --identity or, to check only a file before any key exists, --data")
    if identity and site:
        raise InputError("an identity says which site this is; leave out --site")
    route = route_of(coordinator, proxy) if coordinator else None
    plan = _plan(study, overrides, lambda: _policy_of(identity, policy))
    from secure_fed.app.deployment.doctor import Doctor, PartyOptions

    address = address_of(listen, "--listen")
    examiner = Doctor(
        plan, PartyOptions(out, data, policy, dataset, route, address, spool_mb * 10**6)
    )
    if identity:
        examiner.examine(identity)
    else:
        examiner.examine_without_keys(site)


def coordinator(
    study: StudyFile,
    identity: IdentityFolder,
    out: Out,
    listen: Listen = _LOOPBACK,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in DIR.")] = False,
    spool_mb: Spool = 4000,
    log: Log = logs.LogFormat.TEXT,
    metrics: Metrics = None,
    overrides: Overrides = None,
) -> None:
    """Run a study's coordinator, which the sites connect to."""
    logs.configure(log)
    from secure_fed.app.deployment.addresses import address_of

    plan, address = _plan(study, overrides), address_of(listen, "--listen")
    from secure_fed.app.progress import Display, pausing_on_interrupt
    from secure_fed.app.runs import reported
    from secure_fed.coordinator.service import CoordinatorService, CoordinatorSetup

    setup = CoordinatorSetup(identity, out, address, spool_mb * 10**6, resume)
    service, monitor = CoordinatorService(plan, setup), Display(plan, as_log=True)
    with _metrics(metrics, out), pausing_on_interrupt(monitor):
        service.run(monitor)
    reported(plan, out)
    logs.log.info(
        "the run is over; its results and report are in %s", out, extra={"event": "finished"}
    )


def site(
    study: StudyFile,
    identity: IdentityFolder,
    data: Annotated[Path, _DATA],
    coordinator: Annotated[str, _COORDINATOR],
    out: Out,
    approve: Annotated[
        str | None, typer.Option(metavar="DIGEST", help="Approve the study without a prompt.")
    ] = None,
    policy: PolicyFile = None,
    dataset: Dataset = None,
    proxy: Proxy = None,
    log: Log = logs.LogFormat.TEXT,
    metrics: Metrics = None,
    overrides: Overrides = None,
) -> None:
    """Take part in one run as a site. The same command resumes it."""
    logs.configure(log)
    from secure_fed.app.deployment.addresses import route_of
    from secure_fed.clients.policy import load_policy

    route, limits = route_of(coordinator, proxy), load_policy(policy)
    plan = _plan(study, overrides, lambda: limits)
    from secure_fed.app.deployment import consent
    from secure_fed.clients.agent import Agent, SiteSetup
    from secure_fed.clients.withdrawal import Withdrawn

    agent = Agent(plan, SiteSetup(identity, data, out, route, limits, dataset, policy))
    as_log = log is logs.LogFormat.JSON
    try:
        with _metrics(metrics, out):
            rows = agent.run(
                lambda: consent.approve(plan, agent.name, approve, as_log=as_log),
                is_watched=approve is None and sys.stdin.isatty(),
            )
    except Withdrawn:
        logs.log.warning("this site has withdrawn, and stops", extra={"event": "withdrawn"})
        return
    from secure_fed.clients.ending import read_ending
    from secure_fed.reports.site import write_site_pages

    write_site_pages(plan, agent.name, out, rows)
    if problems := read_ending(out, plan).problems:
        raise InputError(*problems, f"this site's report says what it was left with: see {out}")
    text = "the run is over; its result and this site's own report are in %s"
    logs.log.info(text, out, extra={"event": "finished"})


def status(
    folder: PartyFolder,
    as_json: AsJson = False,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Print Prometheus's format.")
    ] = False,
) -> None:
    """Show where a party stands, running or stopped. It only reads the folder."""
    from secure_fed.app.status.reading import read_status
    from secure_fed.app.status.text import as_text

    if as_json and prometheus:
        raise InputError("--json and --prometheus are two forms of output; choose one")
    found = read_status(folder)
    if prometheus:
        from secure_fed.app.status.prometheus import exposition

        print(exposition(folder, found), end="")
    elif as_json:
        print_json(found)
    else:
        print(as_text(found))


def withdraw(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The site's --out or, with --node, a study's id.")
    ],
    identity: Annotated[
        Path | None, typer.Option(metavar="DIR", help="This site's identity.")
    ] = None,
    node: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The node that is running the study.")
    ] = None,
    by: By = None,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="For this site's own record. It is not sent.")
    ] = None,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="[default: the one last dialled]")
    ] = None,
    proxy: Proxy = None,
) -> None:
    """Take a site out of its run for good, whether it is running or stopped."""
    if node:
        from secure_fed.app.standing.deciding import withdraw_from

        print(withdraw_from(node, folder.name, by, reason or ""))
        return
    if identity is None:
        raise InputError("give this site's --identity or, for a study that a node runs, --node")
    from secure_fed.app.deployment.leaving import withdraw_site

    print(*withdraw_site(folder, identity, reason, coordinator, proxy), sep="\n")


def budget(
    identity: IdentityFolder,
    dataset: Annotated[str | None, typer.Argument(help="Your name for a data set.")] = None,
    epsilon: Annotated[
        float | None, typer.Option(help="Cap the ε of all its runs together.")
    ] = None,
    delta: Annotated[float | None, typer.Option(help="Cap their δ. [default: 1e-4]")] = None,
    force: Annotated[bool, typer.Option("--force", help="Allow a cap to be raised.")] = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Rebuild a damaged budget from its spare.")
    ] = False,
) -> None:
    """Set a data set's privacy cap, and show what each run spent."""
    from secure_fed.app.deployment.budgets import repair_budget, show_budget

    for line in repair_budget(identity) if repair else ():
        print(line)
    print(*show_budget(identity, dataset, epsilon, delta, force=force), sep="\n")


COMMANDS = (identity, enroll, doctor, coordinator, site, status, withdraw, budget)


def _plan(
    path: Path, overrides: list[str] | None, policy: "Callable[[], Policy | None]" = lambda: None
) -> "Plan":
    """Compile a study. That loads the code which it names, so a site's policy is asked first."""

    def admit_method(name: str) -> None:
        if limits := policy():
            limits.admit_method(name)

    study = study_from(path, overrides, admit_method=admit_method)
    if (plugins := study.compiled.settings.plugins) and (limits := policy()):
        limits.check_plugins(plugins)
    return study.compiled.plan


def _policy_of(identity: Path | None, path: Path | None) -> "Policy | None":
    """Load a site's policy. Returns None for the coordinator, which has no policy."""
    from secure_fed.clients.policy import load_policy
    from secure_fed.protocols.messages import COORDINATOR
    from secure_fed.study.identities import load_identity

    is_coordinator = identity and load_identity(identity).card.name == COORDINATOR
    return None if is_coordinator else load_policy(path)


def _metrics(where: str | None, folder: Path) -> AbstractContextManager[None]:
    if where is None:
        return nullcontext()
    from secure_fed.app.deployment.addresses import address_of
    from secure_fed.app.status.prometheus import serving

    return serving(
        folder, address_of(f"127.0.0.1:{where}" if where.isdigit() else where, "--metrics")
    )
