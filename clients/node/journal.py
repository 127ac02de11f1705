"""The site's signed log of decisions: what was decided on each proposal, by whom, and when.

Each entry holds the hash of the one before, and is signed. It is written in the same transaction
as the decision, so no decision can reach the coordinator without its entry.
"""

import time
from collections.abc import Iterator

import msgspec
from cryptography.exceptions import InvalidSignature
from msgspec import Struct

from secure_fed.clients.node.items import Item
from secure_fed.consortium.members import Consortium
from secure_fed.consortium.store import ProposalStore
from secure_fed.errors import InputError
from secure_fed.protocols.derive import digest
from secure_fed.protocols.identity import Card, Identity
from secure_fed.text import printable

_PAGE = 1000


class JournalEntry(Struct, frozen=True):
    """One entry. The attributes are the keys of `inbox --log --json`."""

    number: int
    time: float
    event: str
    by: str
    proposal: str
    text: str
    signer: str  # the fingerprint of the card whose key signed it
    previous: str


class Journal:
    """Appends to the log in a node's store, and verifies it."""

    def __init__(self, store: ProposalStore[Item], identity: Identity) -> None:
        self._store, self._identity = store, identity

    def append(self, event: str, by: str, proposal: str = "", text: str = "") -> None:
        """Sign and add an entry."""
        with self._store.transaction():
            last = self._store.execute("SELECT seq, entry FROM journal ORDER BY seq DESC LIMIT 1")
            number, previous = (last[0][0] + 1, _hash(last[0][1]).hex()) if last else (1, "")
            signer, text = self._identity.card.fingerprint, printable(text)[:500]
            entry = JournalEntry(number, time.time(), event, by, proposal, text, signer, previous)
            encoded = msgspec.json.encode(entry)
            signature = self._identity.signing_key.sign(_hash(encoded))
            self._store.execute("INSERT INTO journal VALUES (?, ?, ?)", number, encoded, signature)

    def verified(self, consortium: Consortium) -> Iterator[JournalEntry]:
        """Yield the entries, oldest first. Raises `InputError` at the first that is not sound."""
        own = self._identity.card
        cards = (own, *map(Card.from_pin, consortium.retired))
        keys = {card.fingerprint: card.signing_key for card in cards if card.name == own.name}
        number, previous = 0, ""
        query = "SELECT entry, signature FROM journal ORDER BY seq LIMIT ? OFFSET ?"
        while rows := self._store.execute(query, _PAGE, number):
            for encoded, signature in rows:
                number += 1
                try:
                    entry = msgspec.json.decode(encoded, type=JournalEntry)
                    keys[entry.signer].verify(signature, _hash(encoded))
                    if (entry.number, entry.previous) != (number, previous):
                        raise InvalidSignature
                except (msgspec.DecodeError, KeyError, TypeError, InvalidSignature):
                    raise InputError(
                        f"entry {number} of the log in {self._store.path} is missing, altered or "
                        "signed by another key; restore the file from a backup"
                    ) from None
                previous = _hash(encoded).hex()
                yield entry


def _hash(encoded: bytes) -> bytes:
    return digest("decision log", encoded)
