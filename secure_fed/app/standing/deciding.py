"""Decide on a proposal from the command line."""

import getpass
from pathlib import Path

from secure_fed.clients.node.comparison import near_repeats
from secure_fed.clients.node.inbox import Inbox
from secure_fed.clients.node.keys import read_node_keys
from secure_fed.text import printable


def open_inbox(file: Path) -> Inbox:
    """Open the inbox of the node that this file sets up. The node need not be running."""
    return Inbox(read_node_keys(file))


def person(named: str | None) -> str:
    """Say who is deciding, for the log. A name that is only claimed comes with the login."""
    login = getpass.getuser()
    claimed = printable(named or "").strip()[:100]
    return f"{claimed} (command line, as {login})" if claimed else f"{login} (command line)"


def approve_one(file: Path, typed: str, by: str | None) -> list[str]:
    """Approve a proposal, and return the lines to print."""
    inbox = open_inbox(file)
    item = inbox.approve(typed, person(by))
    lines = [f"Approved {item.short}: {item.title}"]
    for repeat in near_repeats(inbox, item)[:3]:
        lines.append(f"It nearly repeats {repeat.other.short}. {repeat.risk}")
    if item.change:
        return [*lines, "It takes effect once every other site has consented."]
    return [*lines, "It runs once all its sites approve. Until then, `decline` takes this back."]


def withdraw_from(file: Path, typed: str, by: str | None, reason: str) -> str:
    """Withdraw a node from a run, and return the line to print."""
    item = open_inbox(file).withdraw(typed, person(by), reason)
    return (
        f"This site sends nothing more in {item.short}, and its node will tell the coordinator. "
        "What it sent before stays in the sums and in the model, and no ε is refunded."
    )
