"""The consortium file, which pins every party's card once, and the changes that it can undergo."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import tomlkit
from msgspec import Meta, Struct

from secure_fed.errors import InputError
from secure_fed.protocols.derive import digest
from secure_fed.protocols.identity import Card, Identity
from secure_fed.protocols.messages import COORDINATOR, MAX_SITES, MIN_SITES
from secure_fed.storage import write_bytes
from secure_fed.study import roster
from secure_fed.study.checks import SITE_NAME
from secure_fed.study.toml_file import read_toml

FORMAT = 1
MAX_ANALYSTS = 256

Role = Literal["coordinator", "site", "analyst"]
PartyName = Annotated[str, Meta(pattern=rf"\A{SITE_NAME.pattern}\Z")]

_HEADING = """\
# The parties of a consortium. `secure-fed consortium FILE` prints their fingerprints.
# Do not edit it. `secure-fed amend` proposes a change, to which the sites must consent.
"""


class Change(Struct, frozen=True, forbid_unknown_fields=True):
    """One change to one party. Two at once would let each escape the other party's consent."""

    base: Annotated[str, Meta(max_length=64)]  # the digest of the consortium that it changes
    action: Literal["add", "replace", "remove"]
    role: Role
    name: PartyName
    card: Annotated[str, Meta(max_length=4096)] = ""

    @property
    def title(self) -> str:
        """The change in a few words, such as `Add the site west`."""
        party = "the coordinator" if self.role == "coordinator" else f"the {self.role} {self.name}"
        verb = "Replace the key of" if self.action == "replace" else self.action.capitalize()
        return f"{verb} {party}"


@dataclass(frozen=True)
class Consortium:
    """The parties that may take part in studies or propose them, each with its pinned card."""

    name: str
    coordinator: str
    sites: dict[str, str]
    analysts: dict[str, str]
    retired: tuple[str, ...] = ()  # cards that were replaced or removed, and may never come back

    @cached_property
    def digest(self) -> str:
        """A hash of the whole consortium. No sequence of changes can bring an earlier one back."""
        parties = sorted(self.sites.items()), sorted(self.analysts.items())
        return digest("consortium", self.name, self.coordinator, *parties, self.retired).hex()

    @cached_property
    def cards(self) -> Mapping[str, Card]:
        """Every party's card. Raises `InputError` if one is damaged, or could pass for another."""
        return roster.pinned_cards({COORDINATOR: self.coordinator} | self.sites | self.analysts)

    def __reduce__(self) -> tuple[type["Consortium"], tuple[object, ...]]:
        """Pickle it for a job's process without the parsed cards, which cannot be pickled."""
        return Consortium, (self.name, self.coordinator, self.sites, self.analysts, self.retired)

    def role_of(self, name: str) -> Role | None:
        """Return a party's role, or None for a stranger."""
        if name == COORDINATOR:
            return "coordinator"
        return "site" if name in self.sites else "analyst" if name in self.analysts else None

    def checked(self) -> "Consortium":
        """Return this consortium, or raise `InputError` if it is unsound."""
        names = [COORDINATOR, *self.sites, *self.analysts]
        for name in names:
            if not SITE_NAME.fullmatch(name):
                raise InputError(f"{name!r:.70} cannot name a party; make its identity anew")
        if len({name.casefold() for name in names}) < len(names):
            raise InputError("two parties have the same name; have one make a new identity")
        if not MIN_SITES <= len(self.sites) <= MAX_SITES or len(self.analysts) > MAX_ANALYSTS:
            raise InputError(
                f"a consortium has {MIN_SITES} to {MAX_SITES} sites and up to {MAX_ANALYSTS} "
                f"analysts, and this would have {len(self.sites)} and {len(self.analysts)}"
            )
        for card in self.cards.values():
            if card.pin in self.retired:
                raise InputError(f"this card of {card.name} was retired; make a new identity")
        return self

    def check_member(self, identity: Identity, file: Path, *roles: Role) -> None:
        """Raise `InputError` unless the identity is pinned here, in one of these roles."""
        own = identity.card
        if own.name not in self.cards or self.cards[own.name].der != own.der:
            raise InputError(
                f"{file} does not pin the card of {own.name} ({own.fingerprint}); give the "
                "identity that was enrolled, or ask the coordinator to run `secure-fed amend`"
            )
        if self.role_of(own.name) not in roles:
            raise InputError(
                f"{own.name} is pinned in {file} as the {self.role_of(own.name)}; give the "
                f"identity of the {' or '.join(roles)}"
            )
        roster.check_current(own)

    def consenters(self, change: Change) -> list[str]:
        """List the sites whose consent a change needs. Removing an analyst needs nobody's."""
        if (change.action, change.role) == ("remove", "analyst"):
            return []
        return sorted(name for name in self.sites if name != change.name)

    def changed(self, change: Change) -> "Consortium":
        """Return what a change would make of this consortium. It checks nobody's consent."""
        name, role = change.name, change.role
        if change.base != self.digest:
            raise InputError("the change was made for another state of the consortium; renew it")
        if change.action == "add" and self.role_of(name):
            raise InputError(f"{name} is a party already; to change its card, add --replace")
        if change.action != "add" and self.role_of(name) != role:
            raise InputError(f"the consortium has no {role} {name}; check the name")
        if role == "coordinator" and change.action != "replace":
            raise InputError("a consortium has one coordinator; its card can only be replaced")
        retired = self.retired if change.action == "add" else (*self.retired, self.cards[name].pin)
        if role == "coordinator":
            return replace(self, coordinator=change.card, retired=retired).checked()
        pins = dict(self.sites if role == "site" else self.analysts) | {name: change.card}
        if change.action == "remove":
            del pins[name]
        sites, analysts = (pins, self.analysts) if role == "site" else (self.sites, pins)
        return replace(self, sites=sites, analysts=analysts, retired=retired).checked()

    def write(self, path: Path) -> None:
        """Write the file, atomically."""
        keys = {"format": FORMAT, "name": self.name, "coordinator": self.coordinator}
        tables = {"retired": list(self.retired), "sites": self.sites, "analysts": self.analysts}
        write_bytes(path, (_HEADING + tomlkit.dumps(keys | tables)).encode())

    @classmethod
    def read(cls, path: Path) -> "Consortium":
        """Read a consortium file. Raises `InputError` if it is missing, damaged or unsound."""
        document = read_toml(path, "consortium")
        if isinstance(stored := document.get("format"), int) and stored > FORMAT:
            raise InputError(f"{path} is in a newer format; upgrade secure-fed")
        try:
            return msgspec.convert({"analysts": {}} | document, cls).checked()
        except (msgspec.ValidationError, InputError) as error:
            cause = str(error).splitlines()[0].partition(";")[0]
            raise InputError(
                f"{path} is not a sound consortium file ({cause}); ask the coordinator for its copy"
            ) from None
