"""The secret that a run's sites share, and that the coordinator never sees. It keys their checks.

    SecretQuery -> SecretOffer       a site gives a fresh key, and the digest of any secret it holds
    SecretRequest -> SealedSecret    one site, the dealer, seals its secret under the others' keys

The dealer's signed answer then rides on the next request to each of those sites. This happens
before a run's first sum, and later only for a site that lacks the secret. In the library, the
offers ride on the answers to `Prepare`, which saves a trip.

A dealer seals only under keys that sites of this run have signed, and a site takes only what a site
has signed. So any secret that a site holds is unknown to the coordinator. Receipts carry its
digest, so a sum opens only among sites that hold the same one.
"""

import os
from collections import Counter
from collections.abc import Collection, Iterable

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.blame import SILENT
from secure_fed.protocols.derive import digest
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.messages import (
    Body,
    EncryptedShare,
    Keys,
    PairKey,
    SealedSecret,
    SecretOffer,
    SecretQuery,
    SecretRequest,
    Signed,
)
from secure_fed.protocols.sealing import OVERHEAD, Channel, agree, check_keys
from secure_fed.protocols.wire import Incoming, Outgoing, RunContext

_SECRET = 32  # bytes


def secret_digest(secret: bytes) -> bytes:
    """Return the public name of a secret."""
    return digest("common secret", secret)


def _offer_in(body: Body) -> SecretOffer | None:
    offer = body.offer if isinstance(body, Keys | PairKey) else body
    return offer if isinstance(offer, SecretOffer) else None


class SecretHolder:
    """A site's side of the exchange.

    Attributes:
        secret: The secret, or nothing yet. The caller must store it before each answer leaves.
        private_key: The key of the site's latest offer, until a secret has come under it.
    """

    def __init__(self, context: RunContext, name: str, secret: bytes, private_key: bytes) -> None:
        self._context, self._name = context, name
        self.secret, self.private_key = secret, private_key

    def offer(self) -> SecretOffer:
        """Say which secret the site holds, and give a key under which to send it another."""
        self.private_key = os.urandom(32)
        key = X25519PrivateKey.from_private_bytes(self.private_key).public_key()
        held = secret_digest(self.secret) if self.secret else None
        return SecretOffer(key.public_bytes_raw(), held)

    def deal(self, request: SecretRequest) -> Outgoing:
        """Seal the site's secret for the sites that made these offers. It draws one if need be."""
        offers = {}
        for signed in request.offers:
            message = self._context.verify(signed)
            if message.sender not in self._context.sites or not (offer := _offer_in(message.body)):
                raise ViolationError(Code.FORGED, "a relayed message is not a site's offer")
            offers[message.sender] = offer
        secret = self.secret or os.urandom(_SECRET)
        key = X25519PrivateKey.from_private_bytes(os.urandom(32))
        shares = tuple(
            EncryptedShare(peer, self._channel(key, peer, offer.public).seal(secret))
            for peer, offer in sorted(offers.items())
        )
        self.secret, public = secret, key.public_key().public_bytes_raw()
        return Outgoing(SealedSecret(public, secret_digest(secret), shares))

    def require(self, dealt: Signed | None) -> bytes:
        """Take any secret that was `dealt`, and return the site's. Raise if it has none."""
        if dealt and self.private_key:
            message = self._context.verify(dealt)
            dealer, body = message.sender, message.body
            if dealer not in self._context.sites or not isinstance(body, SealedSecret):
                raise ViolationError(Code.FORGED, "the common secret is not from a site")
            sealed = next((each.sealed for each in body.shares if each.peer == self._name), b"")
            key = X25519PrivateKey.from_private_bytes(self.private_key)
            secret = self._channel(key, dealer, body.public).unseal(sealed)
            if not (secret and secret_digest(secret) == body.secret):
                raise ViolationError(Code.MISSING_SECRET, f"{dealer}'s secret does not open")
            self.secret, self.private_key = secret, b""
        if not self.secret:
            raise ViolationError(Code.MISSING_SECRET, "this site lacks the sites' common secret")
        return self.secret

    def _channel(self, key: X25519PrivateKey, peer: str, public: bytes) -> Channel:
        run = digest("common secret's channel", self._context.study, self._context.run)
        return Channel(agree(key, public), run, self._name, peer)


class SecretHolders:
    """The digest of the secret, once a sum has opened, and the sites that are known to hold it."""

    def __init__(self) -> None:
        self.digest: bytes | None = None
        self.sites: set[str] = set()

    def forget(self, sites: Iterable[str]) -> None:
        """Have the next exchange ask these sites again."""
        self.sites.difference_update(sites)


class SecretExchange:
    """The coordinator's side of one exchange, which needs no trip if all `present` have the secret.

    While `requests` returns any, send them and `receive` the answers.

    Attributes:
        digest: The digest of the secret that the sites are to use.
        ready: The sites that hold it, or that will once they are sent `sealed_for` them.
        reasons: Why each site that was asked is not ready.
    """

    def __init__(
        self, spec: SumSpec, holders: SecretHolders, present: Collection[str], *, is_fixed: bool
    ) -> None:
        """`is_fixed` says that an earlier total has to be checked, so the secret must stay."""
        self._spec, self._is_fixed = spec, is_fixed
        self.digest, self.ready = holders.digest, set(holders.sites)
        self._present = [site for site in spec.context.sites if site in present]
        self._offers: dict[str, tuple[SecretOffer, Signed]] = {}
        self._dealers: list[str] | None = None
        self._dealt: Signed | None = None
        self._asked: list[str] | None = None
        self.reasons: dict[str, str] = {}

    @property
    def is_querying(self) -> bool:
        """Whether the latest requests are the first, which a site may be slow to answer."""
        return self._dealers is None

    @property
    def able(self) -> set[str]:
        """The sites that hold the secret, or that have asked for it."""
        return self.ready | self._offers.keys()

    def sealed_for(self, site: str) -> Signed | None:
        """Return what has to ride on the next request to this site."""
        return self._dealt if site in self._offers else None

    def ride_on(self, sites: Collection[str]) -> None:
        """Take the offers from these sites' answers to `Prepare`, and send no query."""
        self._present, self._asked, self.ready = list(sites), list(sites), set()

    def requests(self) -> dict[str, Outgoing]:
        """Return each site's next request, or none at the end."""
        if self._asked is None:
            self._asked = [site for site in self._present if site not in self.ready]
            self.reasons = dict.fromkeys(self._asked, SILENT)
            if self._asked:
                return dict.fromkeys(self._asked, Outgoing(SecretQuery()))
        if self._dealers is None:
            self._dealers = self._choose_dealers()
        elif self._asked and not self._dealt:  # the dealer has failed
            self._offers.pop(self._asked[0], None)
            self.ready.discard(self._asked[0])
            self.reasons.setdefault(self._asked[0], SILENT)
        self._asked = []
        is_possible = len(self.able) >= self._spec.threshold
        if self._dealt or not (self._offers and self._dealers and is_possible):
            return {}
        dealer = self._dealers.pop(0)
        self._asked = [dealer]
        offers = tuple(signed for site, (_, signed) in self._offers.items() if site != dealer)
        return {dealer: Outgoing(SecretRequest(offers))}

    def _choose_dealers(self) -> list[str]:
        """Settle which secret is used, and list the sites that can deal it, in rotating order."""
        held = Counter(offer.held for offer, _ in self._offers.values() if offer.held)
        if not (self._is_fixed or self.ready.intersection(self._present) or self.digest in held):
            # One site's own word would let a faulty dealer be chosen for ever.
            least = 1 if self._spec.threshold == len(self._spec.context.sites) else 2
            self.digest = next((each for each, n in held.most_common(1) if n >= least), None)
            self.ready.clear()
        for site, (offer, _) in list(self._offers.items()):
            if self.digest and offer.held == self.digest:
                self.ready.add(site)
                del self._offers[site]
        able = [s for s in self._present if s in (self.ready if self.digest else self._offers)]
        at = self._spec.position
        turn = (at.round + at.step + at.attempt) % max(1, len(able))
        return able[turn:] + able[:turn]

    def receive(self, answer: Incoming) -> None:
        """Take a verified answer. Raises `ViolationError` if it is of no use."""
        site, body = answer.message.sender, answer.message.body
        is_doubled = site in self._offers if self.is_querying else self._dealt is not None
        if answer.message.position != self._spec.position or is_doubled:
            raise ViolationError(Code.REPLAYED, f"{site}'s answer is old or doubled")
        if site not in (self._asked or ()):
            raise ViolationError(Code.OUT_OF_ORDER, f"{site}'s answer is not due")
        if answer.payload:
            raise ViolationError(Code.MALFORMED, "its payload is too long")
        if self.is_querying and (offer := _offer_in(body)):
            check_keys([offer.public])
            self._offers[site] = offer, answer.signed
            self.reasons.pop(site, None)
        elif not self.is_querying and isinstance(body, SealedSecret):
            due = [(peer, _SECRET + OVERHEAD) for peer in sorted(self._offers.keys() - {site})]
            found = [(share.peer, len(share.sealed)) for share in body.shares]
            if found != due or self.digest not in (None, body.secret):
                raise ViolationError(Code.BAD_SHARES, "it deals another secret, or to other sites")
            check_keys([body.public])
            self.digest, self._dealt = body.secret, answer.signed
            self.ready |= self._offers.keys()
            self._offers.pop(site, None)
        else:
            raise ViolationError(Code.OUT_OF_ORDER, f"{site}'s answer is not due")

    def note_refusal(self, site: str, code: Code) -> None:
        """Record why a site that was asked is not ready."""
        if site in (self._asked or ()) and not (self.is_querying and site in self._offers):
            self.reasons[site] = code
