"""Every message of the wire format, as frozen records that are checked when decoded.

`transitions.py` says which request and which answer is due in each phase of a sum.
Any request may be answered by a Refusal. A run begins with the exchange of `common_secret.py`,
and ends with

    Proposal -> ModelSignature;  Finish -> LedgerHead
"""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from secure_fed.protocols.errors import Code

WIRE_VERSION = 3
MIN_SITES = 3
MAX_SITES = 256
MAX_ATTEMPTS = 100  # at one sum
COORDINATOR = "coordinator"

Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
Name = Annotated[str, Meta(min_length=1, max_length=64)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Small = Annotated[bytes, Meta(max_length=4096)]
_PER_SITE = Meta(max_length=MAX_SITES)
Names = Annotated[tuple[Name, ...], _PER_SITE]
Cause = Literal["withdrawn", "lost", "interrupted", "failed", "spoilt"]  # why a run ends early


class Phase(StrEnum):
    """The phases of a sum, named as by Bonawitz et al."""

    ADVERTISE_KEYS = "advertise keys"
    SHARE_KEYS = "share keys"
    MASKED_INPUT = "masked input"
    CONSISTENCY_CHECK = "consistency check"
    UNMASKING = "unmasking"


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable record, which is refused on decoding if it has an undeclared field."""


class Position(Record, frozen=True, order=True, array_like=True):
    """Which sum of the run, and which attempt at it. Rounds count from 1, and the rest from 0."""

    round: Count
    step: Count
    attempt: Annotated[int, Meta(ge=0, lt=MAX_ATTEMPTS)] = 0

    @property
    def first(self) -> "Position":
        """The first attempt at this sum, by which the history knows it."""
        return Position(self.round, self.step)

    @property
    def again(self) -> "Position":
        """The next attempt at this sum."""
        return Position(self.round, self.step, self.attempt + 1)


class Signed(Record, frozen=True, array_like=True):
    """An encoded `Message` and its sender's signature. It stays valid when relayed."""

    version: int
    content: bytes
    signature: Annotated[bytes, Meta(min_length=64, max_length=64)]


Relayed = Annotated[tuple[Signed, ...], _PER_SITE]


class Part(Record, frozen=True):
    """A named piece of a broadcast. If `attached`, its bytes are in the payload, in order."""

    name: Name
    size: Count
    digest: Digest
    attached: bool


Parts = Annotated[tuple[Part, ...], Meta(max_length=16)]


class EncryptedShare(Record, frozen=True, array_like=True):
    """A share for one site. `peer` is its recipient in `Shares`, and its dealer in `Delivery`."""

    peer: Name
    sealed: bytes


EncryptedShares = Annotated[tuple[EncryptedShare, ...], _PER_SITE]


class QuorumProof(Record, frozen=True):
    """Proof that enough sites signed this survivor list."""

    position: Position
    survivors: Names
    endorsements: Relayed


class HistoryLink(Record, frozen=True, array_like=True):
    """A sum that reached a quorum. `survivors` has one bit for each site, in name order.

    `total` is the SHA-256 of what the sites are shown of its total.
    """

    position: Position
    broadcast: Digest
    survivors: Annotated[bytes, Meta(max_length=MAX_SITES // 8)]
    total: Annotated[bytes, Meta(max_length=32)] = b""


class Past(Record, frozen=True):
    """The links of history that follow the first `known`, and the newest one's quorum proof."""

    known: Count = 0
    links: tuple[HistoryLink, ...] = ()
    proof: Relayed = ()


class ChainHead(Record, frozen=True):
    """The length of a hash-chained log, and its last hash."""

    entries: Count
    digest: Digest


class Tagged(Record, frozen=True, tag=True):
    """The body of a message."""

    @classmethod
    def kind(cls) -> str:
        """Return the message's name, as it appears on the wire and in logs."""
        return str(cls.__struct_config__.tag)


class SecretQuery(Tagged, frozen=True):
    """Asks whether the site holds the sites' common secret."""


class SecretOffer(Tagged, frozen=True):
    """A fresh X25519 key under which to seal that secret, and the digest of any that is held."""

    public: Digest
    held: Digest | None


class SecretRequest(Tagged, frozen=True):
    """Asks one site to seal the common secret for the sites that signed these offers."""

    offers: Relayed


class SealedSecret(Tagged, frozen=True):
    """The dealer's fresh X25519 key, the secret's digest, and the secret sealed for each peer."""

    public: Digest
    secret: Digest
    shares: EncryptedShares


class Prepare(Tagged, frozen=True):
    """Asks for fresh keys, ahead of a sum's broadcast."""


class Keys(Tagged, frozen=True):
    """A site's fresh public keys for one sum, in its back end's form."""

    public: Small
    offer: SecretOffer | None = None  # only in answer to `Prepare`


class PairKey(Tagged, frozen=True):
    """A site's fresh X25519 key, for sums in one round trip from this message's position on."""

    public: Annotated[bytes, Meta(min_length=32, max_length=32)]
    offer: SecretOffer | None = None  # only in answer to `Prepare`


class KeyList(Tagged, frozen=True):
    """The signed `Keys` or `PairKey` of every site that goes on."""

    keys: Relayed


class Shares(Tagged, frozen=True):
    """An encrypted share for each other site on the key list, in name order."""

    shares: EncryptedShares


class Delivery(Tagged, frozen=True):
    """The encrypted shares dealt to one site. Their dealers are the peers that it masks with."""

    shares: EncryptedShares
    again: bool = False  # it follows a complaint, and is not to be answered by another


class Start(Tagged, frozen=True):
    """Begins a sum. The attached parts of the broadcast are this message's payload.

    With `keys` it asks for the upload at once. They are the shares that were dealt early; or, for
    one round trip, the list of pair keys, which is empty if the site has taken it before. `secret`
    is a dealer's `SealedSecret`, for a site that lacks it.
    """

    parts: Parts
    past: Past = field(default_factory=Past)
    keys: Delivery | KeyList | None = None
    secret: Signed | None = None


class Receipt(Tagged, frozen=True):
    """Digests of the broadcast, keys and common secret behind the upload, which is the payload."""

    broadcast: Digest
    keys: Digest
    secret: Digest = bytes(32)


class SurvivorList(Tagged, frozen=True):
    """The signed `Receipt` of every site whose upload is in the total."""

    receipts: Relayed
    ahead: Position | None = None  # a later sum, for which early keys are asked


class EarlyKeys(Record, frozen=True, array_like=True):
    """A site's fresh public keys for a later sum, and for no other."""

    position: Position
    public: Small


class Endorsement(Tagged, frozen=True):
    """A site's signature on one survivor list, whose receipts all equal its own."""

    survivors: Digest
    receipt: Receipt
    early: EarlyKeys | None = None


class OpenRequest(Tagged, frozen=True):
    """Asks for shares of the survivors' seeds and the dropouts' keys, with a quorum proof."""

    endorsements: Relayed
    seeds_of: Names
    keys_of: Names


class Reveal(Tagged, frozen=True):
    """A site's help in opening the sum is this message's payload."""

    early: EncryptedShares = ()  # for the sum that its endorsement had early keys for


class Refusal(Tagged, frozen=True):
    """A site declines a request. With `dealers`, it complains that their shares do not open."""

    code: Code
    dealers: Names = ()


class EarlyEnd(Record, frozen=True):
    """The coordinator's own account of why a run ends before its last step."""

    position: Position  # of the first sum that is missing from the model
    cause: Cause
    sites: Names  # those that withdrew, did not come back, or kept dropping out


class Proposal(Tagged, frozen=True):
    """Asks a site to sign the final model. No sum follows.

    As in a `Start`, the payload holds `parts`: the model, and all that a site needs to replay it.
    """

    early: EarlyEnd | None = None
    parts: Parts = ()
    past: Past = field(default_factory=Past)
    secret: Signed | None = None


class ModelSignature(Tagged, frozen=True):
    """A site's signature on the digest of the one final model that it accepts."""

    model: Digest


class Finish(Tagged, frozen=True):
    """The run is over, and the final model is this message's payload.

    A quorum has signed it, unless the run ends `early` with too few sites left for one.
    """

    transcript: ChainHead
    signatures: Relayed
    early: EarlyEnd | None = None


class LedgerHead(Tagged, frozen=True):
    """A site's last message, which fixes the length of its ledger."""

    ledger: ChainHead


Request = Prepare | Start | KeyList | Delivery | SurvivorList | OpenRequest | Proposal | Finish
Answer = (
    Keys | PairKey | Shares | Receipt | Endorsement | Reveal | Refusal | ModelSignature | LedgerHead
)
Body = Request | Answer | SecretQuery | SecretOffer | SecretRequest | SealedSecret


class Message(Record, frozen=True):
    """The signed content of a packet: the body, where it belongs, and the payload's digest."""

    study: Digest
    run: Name
    position: Position
    sender: Name
    recipient: Name
    payload: Digest
    body: Body
