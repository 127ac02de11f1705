"""`secure-fed consortium` founds a consortium, and `secure-fed amend` words a change to it."""

from collections.abc import Sequence
from pathlib import Path

from secure_fed.consortium.members import Change, Consortium, Role
from secure_fed.errors import InputError
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.study import roster
from secure_fed.study.identities import load_card
from secure_fed.text import printable


def found(file: Path, name: str, parties: Sequence[Path], analysts: Sequence[Path]) -> None:
    """Write a new consortium file. An existing one is never changed here."""
    if file.exists():
        raise InputError(
            f"{file} already exists; to add a party or replace a key, run `secure-fed amend`, "
            "which asks the sites for their consent"
        )
    members, others = ([load_card(path) for path in paths] for paths in (parties, analysts))
    roster.check_current(*members, *others)
    names = [card.name for card in (*members, *others)]
    if twice := [each for each in names if names.count(each) > 1]:
        raise InputError(f"two of these cards are {twice[0]!r:.70}'s; give one for each party")
    sites = {card.name: card.pin for card in members}
    if (coordinator := sites.pop(COORDINATOR, None)) is None:
        raise InputError("the coordinator's card is missing; give coordinator.card with the sites'")
    pins = {card.name: card.pin for card in others}
    Consortium(printable(name)[:100], coordinator, sites, pins).checked().write(file)


def describe(file: Path) -> list[str]:
    """Return lines that give each party's role and fingerprint."""
    consortium = Consortium.read(file)
    return [
        f"{printable(consortium.name)}, with the digest {consortium.digest[:16]}",
        *(
            f"  {card.fingerprint}  until {card.expires:%Y-%m-%d}  "
            f"{consortium.role_of(name):<12} {name}"
            for name, card in consortium.cards.items()
        ),
        "Confirm each fingerprint with its owner, over a channel other than this file's.",
    ]


def change_for(
    consortium: Consortium,
    path: Path | None,
    remove: str | None,
    *,
    is_analyst: bool,
    replace: bool,
) -> Change:
    """Return the change that the options of `amend` ask for, if the consortium could make it."""
    if (path is None) == (remove is None):
        raise InputError("a change is to one party; give either its card, or --remove NAME")
    card = load_card(path) if path else None
    name = card.name if card else remove or ""
    role: Role | None = "analyst" if is_analyst else "site"
    if replace or not card:
        role = consortium.role_of(name)
    if role is None:
        raise InputError(f"the consortium has no party {name!r:.70}; check the name")
    if card:
        roster.check_current(card)
        change = Change(consortium.digest, "replace" if replace else "add", role, name, card.pin)
    else:
        change = Change(consortium.digest, "remove", role, name)
    consortium.changed(change)
    return change
