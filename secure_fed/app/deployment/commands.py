"""`identity`, `enroll`, `doctor`, `coordinator`, `site` and `budget`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secure_fed.app import logs
from secure_fed.app.options import Overrides, StudyFile
from secure_fed.errors import InputError

if TYPE_CHECKING:
    from secure_fed.protocols.rpc.route import Address, Route
    from secure_fed.schema.settings import Settings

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
    cards: Annotated[list[Path], typer.Argument(metavar="CARD...", help="NAME.card files.")],
    replace: Annotated[bool, typer.Option("--replace", help="Change a party's card.")] = False,
) -> None:
    """Pin parties' cards in a study."""
    from secure_fed.app.deployment.enrolment import enrol

    print(*enrol(study, cards, replace=replace), sep="\n")


def doctor(
    study: StudyFile,
    identity: IdentityFolder,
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
    settings, route = (
        _settings(study, overrides),
        _route(coordinator, proxy) if coordinator else None,
    )
    from secure_fed.app.deployment.doctor import Doctor, PartyOptions

    address = _address(listen, "--listen")
    Doctor(
        settings,
        PartyOptions(identity, out, data, policy, dataset, route, address, spool_mb * 10**6),
    ).examine()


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
    settings, address = _settings(study, overrides), _address(listen, "--listen")
    from secure_fed.app.deployment.status import StatusLog
    from secure_fed.app.progress import pausing_on_interrupt
    from secure_fed.app.runs import reported
    from secure_fed.coordinator.service import CoordinatorService, CoordinatorSetup

    setup = CoordinatorSetup(identity, out, address, spool_mb * 10**6, resume)
    service, monitor = CoordinatorService(settings, setup), StatusLog(settings.rounds)
    with pausing_on_interrupt(monitor):
        service.run(monitor)
    reported(out)
    logs.log.info(
        "the run is over; the model and the report are in %s", out, extra={"event": "finished"}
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
    settings, route = _settings(study, overrides), _route(coordinator, proxy)
    from secure_fed.app.deployment import consent
    from secure_fed.clients.agent import Agent, SiteSetup
    from secure_fed.clients.policy import load_policy

    setup = SiteSetup(identity, data, out, route, load_policy(policy), dataset, policy)
    agent = Agent(settings, setup)
    as_log = log is logs.LogFormat.JSON
    agent.run(lambda: consent.approve(settings, agent.name, agent.cards, approve, as_log=as_log))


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


def _settings(study: Path, overrides: list[str] | None) -> "Settings":
    from secure_fed.study.study import load_study, parse_overrides

    return load_study(study, parse_overrides(overrides or []))._settings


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
