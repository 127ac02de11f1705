"""Declare the commands of a standing consortium, from founding it to deciding on a study."""

from pathlib import Path
from typing import Annotated

import typer

from secure_fed.app import logs
from secure_fed.app.deployment.commands import By, IdentityFolder, Log, Proxy
from secure_fed.app.options import AsJson, Overrides, StudyFile, print_json, study_from
from secure_fed.errors import InputError

_IDENTITY, _CONSORTIUM, _NODE = Path("identity"), Path("consortium.toml"), Path("node.toml")
_LOOPBACK = "127.0.0.1:8443"

ConsortiumFile = Annotated[Path, typer.Option(metavar="FILE", help="The consortium file.")]
Where = Annotated[str, typer.Option(metavar="HOST:PORT", help="Where `serve` listens.")]
NodeFile = Annotated[Path, typer.Option(metavar="FILE", help="The node's settings.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="The proposal's id.")]
AnyId = Annotated[str | None, typer.Argument(metavar="[ID]", help="One proposal's id.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow it to its end, and fetch any results.")]
Results = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A new folder for them. [default: results/ID]")
]
Days = Annotated[int, typer.Option(min=1, max=90, help="How long the sites have to approve it.")]


def consortium(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The consortium file.")],
    cards: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[CARD...]", help="The coordinator's card, and each site's."),
    ] = None,
    analyst: Annotated[
        list[Path] | None,
        typer.Option(metavar="CARD", help="Someone who may propose studies. Repeatable."),
    ] = None,
    name: Annotated[str, typer.Option(help="What the consoles call it.")] = "The consortium",
) -> None:
    """Found a consortium by pinning its parties' cards, or show their fingerprints."""
    from secure_fed.app.standing import founding

    if cards or analyst:
        founding.found(file, name, cards or [], analyst or [])
    print(*founding.describe(file), sep="\n")


def amend(
    card: Annotated[
        Path | None, typer.Argument(metavar="[CARD]", help="The card of a new party, or a new key.")
    ] = None,
    analyst: Annotated[bool, typer.Option("--analyst", help="The new party is no site.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="It replaces a party's key.")] = False,
    remove: Annotated[str | None, typer.Option(metavar="NAME", help="Remove a party.")] = None,
    identity: IdentityFolder = _IDENTITY,
    consortium: ConsortiumFile = _CONSORTIUM,
    coordinator: Where = _LOOPBACK,
    proxy: Proxy = None,
    days: Days = 30,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the sites decide.")] = False,
) -> None:
    """Propose a change to the consortium, to which every other site must consent."""
    from secure_fed.app.standing.analyst import Analyst
    from secure_fed.app.standing.founding import change_for

    client = Analyst(identity, consortium, coordinator, proxy, ("coordinator",))
    change = change_for(client.consortium, card, remove, is_analyst=analyst, replace=replace)
    proposal = client.submit(change, days)
    if wait:
        client.follow(proposal, None)


def serve(
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="Its settings.")] = Path(
        "serve.toml"
    ),
    log: Log = logs.LogFormat.TEXT,
) -> None:
    """Run the standing coordinator, which runs each study that its sites approve."""
    logs.configure(log)
    from secure_fed.app.standing.services import run_coordinator

    run_coordinator(file, as_json=log is logs.LogFormat.JSON)


def node(
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="Its settings.")] = _NODE,
    enrol_anew: Annotated[
        bool, typer.Option("--enrol-anew", help="Accept a consortium file that was replaced.")
    ] = False,
    log: Log = logs.LogFormat.TEXT,
) -> None:
    """Run a site's standing node, which receives proposals and runs the approved ones."""
    logs.configure(log)
    from secure_fed.app.standing.services import run_node

    run_node(file, enrol_anew=enrol_anew, as_json=log is logs.LogFormat.JSON)


def account(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Leave it out to list the accounts.")
    ] = None,
    config: Annotated[
        Path, typer.Option(metavar="FILE", help="The node's or the coordinator's settings.")
    ] = _NODE,
    reset: Annotated[bool, typer.Option("--reset", help="Give it a new password.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Delete it.")] = False,
) -> None:
    """Make a login for a console, and print its first password."""
    from secure_fed.app.console.accounts import Accounts
    from secure_fed.consortium.settings import state_folder

    accounts = Accounts(state_folder(config))
    if name is None:
        print(*accounts.hashes() or ["There is no account. To make one, give its name."], sep="\n")
    elif remove:
        accounts.remove(name)
        print(f"{name} can no longer log in.")
    else:
        password = accounts.create(name, reset=reset)
        print(f"Name:     {name.strip()}\nPassword: {password}")
        print("It is shown only this once, and can be changed in the console.")


def submit(
    study: StudyFile,
    identity: IdentityFolder = _IDENTITY,
    consortium: ConsortiumFile = _CONSORTIUM,
    coordinator: Where = _LOOPBACK,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="For each site with no sites.NAME.data.")
    ] = None,
    wait: Wait = False,
    out: Results = None,
    again: Annotated[bool, typer.Option("--again", help="Repeat an earlier study.")] = False,
    days: Days = 30,
    proxy: Proxy = None,
    overrides: Overrides = None,
) -> None:
    """Sign a study, propose it to its sites, and print the proposal's id."""
    from secure_fed.app.standing.analyst import Analyst, refuse_used
    from secure_fed.consortium.studies import propose

    refuse_used(out)
    loaded, client = study_from(study, overrides), Analyst(identity, consortium, coordinator, proxy)
    proposal = client.submit(propose(loaded, client.consortium, dataset, again=again), days)
    if wait or out:
        client.follow(proposal, out)


def studies(
    id_: AnyId = None,
    identity: IdentityFolder = _IDENTITY,
    consortium: ConsortiumFile = _CONSORTIUM,
    coordinator: Where = _LOOPBACK,
    wait: Wait = False,
    out: Results = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Take it back, or stop it.")] = False,
    as_json: AsJson = False,
    proxy: Proxy = None,
) -> None:
    """Show your proposals, and who has approved, declined or not yet answered each."""
    from secure_fed.app.standing.analyst import Analyst, as_lines, refuse_used

    if id_ is None and (wait or out or cancel):
        raise InputError("--wait, --out and --cancel are for one proposal; give its id")
    refuse_used(out)
    client = Analyst(identity, consortium, coordinator, proxy)
    if id_ and (wait or out) and not cancel:
        client.follow(id_, out)
        return
    found = [client.cancel(id_)] if id_ and cancel else client.look(id_ or "")
    if as_json:
        print_json(found[0] if id_ else found)
    else:
        print(*as_lines(found, in_full=bool(id_)), sep="\n")


def inbox(
    id_: AnyId = None,
    node: NodeFile = _NODE,
    everything: Annotated[bool, typer.Option("--all", help="List closed ones too.")] = False,
    log: Annotated[bool, typer.Option("--log", help="Verify and show the signed log.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Have its data checked again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the proposals at this site, or one proposal in full."""
    from secure_fed.app.standing import deciding, inbox_text

    if check and id_ is None:
        raise InputError("--check is for one proposal; give its id")
    opened = deciding.open_inbox(node)
    if id_ and check:
        opened.check_again(id_)
    if log:
        inbox_text.print_log(opened, id_, as_json=as_json)
    elif id_:
        inbox_text.print_item(opened, opened.store.find(id_), as_json=as_json)
    else:
        inbox_text.print_list(opened, everything=everything, as_json=as_json)


def approve(id_: Id, node: NodeFile = _NODE, by: By = None) -> None:
    """Approve a proposal in this site's inbox, for one run."""
    from secure_fed.app.standing.deciding import approve_one

    print(*approve_one(node, id_, by), sep="\n")


def decline(
    id_: Id,
    node: NodeFile = _NODE,
    by: By = None,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="For this site's own log. It is not sent.")
    ] = "",
) -> None:
    """Decline a proposal, or take back an approval before its run begins."""
    from secure_fed.app.standing.deciding import open_inbox, person

    item = open_inbox(node).decline(id_, person(by), reason)
    print(f"Declined {item.short}. The analyst is told so, but not by whom or why.")


COMMANDS = (consortium, amend, serve, node, account, submit, studies, inbox, approve, decline)
