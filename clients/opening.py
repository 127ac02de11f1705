"""How many CKKS totals a site will find bad in one run, before it opens no more.

Whether a crafted total passes can depend on one site's upload, so each refusal may tell a hostile
coordinator about a bit of it. Yet any peer can cause refusals, with an upload that does not match
its tags, and the search for that peer needs a few. So a site stops opening, and still uploads.
"""

from functools import cached_property
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from secure_fed.ledger.chain import read_chain
from secure_fed.protocols.errors import Code, ViolationError


class BadTotals:
    """The ledger holds each refusal before it is sent, and so carries the count over restarts."""

    def __init__(self, ledger: Path, key: Ed25519PublicKey) -> None:
        self._ledger, self._key = ledger, key

    @cached_property
    def count(self) -> int:
        """Read from the ledger when first needed; the site adds to it from then on."""
        entries = read_chain(self._ledger, self._key)[1]
        return sum(entry.kind == "Refusal" and Code.BAD_SUM in entry.fields for entry in entries)

    def check(self, limit: float) -> None:
        """Refuse, before anything is decrypted, if the limit is reached."""
        if self.count >= limit:
            raise ViolationError(
                Code.POLICY, f"this site has refused {self.count} totals, and opens no more"
            )
