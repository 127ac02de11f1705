"""The interface between the rules of a sum, which never vary, and the protection of its uploads."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.fixed_point import Layout, Vector, Words
from secure_fed.protocols.messages import MIN_SITES, Phase, Position
from secure_fed.protocols.transitions import Form
from secure_fed.protocols.wire import Buffer, RunContext

if TYPE_CHECKING:
    from secure_fed.protocols.phases import PhasedSum

Sites = Sequence[str]  # their names
BySite = Mapping[str, bytes]  # a key, share or reveal for each site


def least_threshold(sites: int) -> int:
    """Return the lowest safe threshold: a majority, so that any two quorums overlap."""
    return max(MIN_SITES, sites // 2 + 1)


def _any_survivors(_: Set[str]) -> bool:
    return True


@dataclass(frozen=True)
class SumSpec:
    """The parameters of one sum, which each party derives from the study and the broadcast.

    The tests of small cells count the rows of `tested`, or else of all sites, and open only if
    all of those survive. `secret` is the digest of the sites' common secret, which a driver sets.
    """

    context: RunContext
    position: Position
    layout: Layout
    threshold: int
    broadcast: bytes
    admits: Callable[[Set[str]], bool] = _any_survivors
    tested: tuple[str, ...] = ()
    secret: bytes = bytes(32)

    def __post_init__(self) -> None:
        sites = len(self.context.sites)
        if not least_threshold(sites) <= self.threshold <= sites:
            raise ValueError(f"a threshold of {self.threshold} is unsafe with {sites} sites")

    @property
    def tested_sites(self) -> tuple[str, ...]:
        return self.tested or self.context.sites

    @cached_property
    def id(self) -> bytes:
        return self.context.sum_id(self.position)


class Protector(Protocol):
    """A site's secrets for one sum. `SiteSum` calls the methods in this order."""

    def public_keys(self) -> bytes:
        """Return the fresh public keys that the site advertises."""

    def share(self, keys: BySite) -> tuple[dict[str, bytes], bytes]:
        """Return an encrypted share for each peer in `keys`, and any bytes meant for all peers."""

    def unopened(self, encrypted: BySite, relayed: Buffer) -> list[str]:
        """List the peers whose shares do not open. A wrong length raises `ViolationError`."""

    def protect(self, spec: SumSpec, encrypted: BySite, relayed: Buffer, vector: Vector) -> Buffer:
        """Return the protected upload. `encrypted` has the share of each remaining peer."""

    def reveal(self, survivors: Sites, dropped: Sites, total: Buffer) -> Buffer:
        """Return the site's help in opening the total: key shares, or a decryption."""


class Accumulator(Protocol):
    """The running total of one sum. A method that raises `ViolationError` has changed nothing."""

    def payload_limit(self, phase: Phase) -> int:
        """Return the most bytes that a site's answer may carry in this phase."""

    def take_keys(self, public: bytes) -> None:
        """Accept a site's public keys, unless a peer would refuse them."""

    def begin_shares(self, listed: Sites) -> None:
        """Note which sites are on the key list."""

    def take_shares(self, site: str, encrypted: BySite, payload: memoryview) -> None:
        """Accept a site's encrypted shares, if they have exactly the right length."""

    def begin_uploads(self, members: Sites) -> Buffer:
        """Reset the total, and return the payload that goes to every member with its shares."""

    def accumulate(self, upload: memoryview) -> None:
        """Add one upload to the total."""

    def to_open(self) -> Buffer:
        """Return the payload of the request to open the total."""

    def check_reveal(
        self, site: str, reveal: memoryview, survivors: Sites, dropped: Sites, accused: Sites
    ) -> None:
        """Check a site's reveal. `accused` are the peers that `site` has complained of."""

    def open(self, keys: BySite, survivors: Sites, dropped: Sites, reveals: BySite) -> Words:
        """Remove the protection from the total, and return its integers."""


@dataclass(frozen=True)
class Backend:
    """The code of a back end. `five_trips` makes the coordinator's machine for one sum."""

    name: str
    site: Callable[[SumSpec, str], Protector]
    coordinator: Callable[[SumSpec], Accumulator]
    five_trips: Callable[[SumSpec, "Backend", Exclusions], "PhasedSum"]
    forms: tuple[Form, ...] = (Form.FIVE_TRIPS,)
