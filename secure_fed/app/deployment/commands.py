"""`identity`, `enroll`, `doctor`, `coordinator`, `site` and `budget`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secure_fed.app import logs
from secure_fed.app.options import Overrides, StudyFile
from secure_fed.errors import InputError

if TYPE_CHECKING:
    from secure_fed.clients.policy import Policy
    from secure_fed.plan.plan import Plan
    from secure_fed.protocols.rpc.route import Address, Route

_LOOPBACK = "127.0.0.1:8443"

IdentityFolder = Annotated[Path, typer.Option(metavar="DIR", help="This party's identity.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="This party's folder for this one run.")]
Listen = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="0.0.0.0:8443 lets other machines connect.")
]
Spool = Annotated[int, typer.Option(min=1, help="Disk for uploads that wait their turn, in MB.")]
Proxy = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="An HTTP proxy to go through.")
]
PolicyFile = Annotated[Path | None, typer.Option(metavar="FILE", help="This site's own limits.")]
Dataset = Annotated[str | None, typer.Option(metavar="NAME", help="The data set to charge.")]
Log = Annotated[logs.LogFormat, typer.Option(help="The form of the log on stderr.")]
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
        str | None, typer.Option(metavar="NAME", help="Without --identity: whose data it is.")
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
    if identity is None and (data is None or coordinator):
        raise InputError("give --identity or, to check only a file before any key exists, --data")
    if identity and site:
        raise InputError("an identity says which site this is; leave out --site")
    route = _route(coordinator, proxy) if coordinator else None
    plan = _plan(study, overrides, lambda: _policy_of(identity, policy))
    from secure_fed.app.deployment.doctor import Doctor, PartyOptions

    address = _address(listen, "--listen")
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
    overrides: Overrides = None,
) -> None:
    """Run a study's coordinator, which the sites connect to."""
    logs.configure(log)
    plan, address = _plan(study, overrides), _address(listen, "--listen")
    from secure_fed.app.deployment.status import StatusLog
    from secure_fed.app.progress import pausing_on_interrupt
    from secure_fed.app.runs import reported
    from secure_fed.coordinator.service import CoordinatorService, CoordinatorSetup

    setup = CoordinatorSetup(identity, out, address, spool_mb * 10**6, resume)
    service, monitor = CoordinatorService(plan, setup), StatusLog(plan.rounds)
    with pausing_on_interrupt(monitor):
        service.run(monitor)
    reported(out)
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
    overrides: Overrides = None,
) -> None:
    """Take part in one run as a site. The same command resumes it."""
    logs.configure(log)
    from secure_fed.clients.policy import load_policy

    route, limits = _route(coordinator, proxy), load_policy(policy)
    plan = _plan(study, overrides, lambda: limits)
    from secure_fed.app.deployment import consent
    from secure_fed.clients.agent import Agent, SiteSetup

    agent = Agent(plan, SiteSetup(identity, data, out, route, limits, dataset, policy))
    as_log = log is logs.LogFormat.JSON
    agent.run(
        lambda: consent.approve(plan, agent.name, approve, as_log=as_log),
        is_watched=approve is None and sys.stdin.isatty(),
    )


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


COMMANDS = (identity, enroll, doctor, coordinator, site, budget)


def _plan(
    path: Path, overrides: list[str] | None, policy: "Callable[[], Policy | None]" = lambda: None
) -> "Plan":
    """Compiling a study loads the code that it names, so a site's policy comes first."""
    from secure_fed.study.study import load_study, parse_overrides

    def admit_method(name: str) -> None:
        if limits := policy():
            limits.admit_method(name)

    study = load_study(path, parse_overrides(overrides or []), admit_method=admit_method)
    if (plugins := study._settings.plugins) and (limits := policy()):
        limits.check_plugins(plugins)
    return study._plan


def _policy_of(identity: Path | None, path: Path | None) -> "Policy | None":
    """The coordinator has none."""
    from secure_fed.clients.policy import load_policy
    from secure_fed.protocols.messages import COORDINATOR
    from secure_fed.study.identities import load_identity

    is_coordinator = identity and load_identity(identity).card.name == COORDINATOR
    return None if is_coordinator else load_policy(path)


def _address(text: str, option: str) -> "Address":
    from secure_fed.protocols.rpc.route import Address

    try:
        return Address.parse(text)
    except ValueError:  # the text is not repeated: a proxy's may hold a password
        raise InputError(f"{option} is not an address; write HOST:PORT, and nothing more") from None


def _route(coordinator: str, proxy: str | None) -> "Route":
    from secure_fed.protocols.rpc.route import Route

    if proxy is None:
        return Route(_address(coordinator, "--coordinator"))
    for name in ("no_proxy", "no_grpc_proxy"):  # gRPC would let these overrule --proxy
        os.environ.pop(name, None)
    through = _address(proxy.removeprefix("http://").removesuffix("/"), "--proxy")
    return Route(_address(coordinator, "--coordinator"), through)
