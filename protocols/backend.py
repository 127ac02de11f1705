"""The seam between the rules of a sum, which never vary, and how its uploads are protected."""

from collections.abc import Callable, Collection, Mapping, Sequence, Set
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


def least_threshold(sites: int) -> int:
    """Any lower, and two disjoint sets of sites could each open the same sum."""
    return max(MIN_SITES, sites // 2 + 1)


def _any_survivors(_: Set[str]) -> bool:
    return True


@dataclass(frozen=True)
class SumSpec:
    """One sum, as each party derives it for itself from the study and the broadcast."""

    context: RunContext
    position: Position
    layout: Layout
    threshold: int
    broadcast: bytes
    admits: Callable[[Set[str]], bool] = _any_survivors

    def __post_init__(self) -> None:
        sites = len(self.context.sites)
        if not least_threshold(sites) <= self.threshold <= sites:
            raise ValueError(f"a threshold of {self.threshold} is unsafe with {sites} sites")

    @cached_property
    def id(self) -> bytes:
        return self.context.sum_id(self.position)


class Protector(Protocol):
    """A site's secrets for one sum. `SiteSum` calls the methods in this order."""

    def public_keys(self) -> bytes: ...

    def share(self, keys: Mapping[str, bytes]) -> tuple[dict[str, bytes], bytes]:
        """An encrypted share for each peer in `keys`, and any bytes that are for all of them."""

    def unopened(self, encrypted: Mapping[str, bytes], relayed: Buffer) -> list[str]:
        """The peers whose shares are of no use. A wrong length is the coordinator's fault."""

    def protect(
        self,
        spec: SumSpec,
        encrypted: Mapping[str, bytes],
        relayed: Buffer,
        contribution: Vector,
    ) -> Buffer:
        """The upload, given the encrypted share of each peer that is still there."""

    def reveal(self, survivors: Sequence[str], dropped: Sequence[str], total: Buffer) -> Buffer: ...


class Accumulator(Protocol):
    """The running total of one sum. A method that raises `ViolationError` has changed nothing."""

    def payload_limit(self, phase: Phase) -> int:
        """The most bytes that a site's answer may carry."""

    def take_keys(self, public: bytes) -> None:
        """Refuse any keys that a peer would refuse."""

    def begin_shares(self, listed: Sequence[str]) -> None:
        """These sites are on the key list."""

    def take_shares(self, site: str, encrypted: Mapping[str, bytes], payload: memoryview) -> None:
        """Refuse any length but the exact one."""

    def begin_uploads(self, members: Sequence[str]) -> Buffer:
        """Start the total from zero. Returns what goes to every member with its shares."""

    def accumulate(self, upload: memoryview) -> None: ...

    def to_open(self) -> Buffer:
        """What goes with the request to open."""

    def check_reveal(
        self,
        site: str,
        reveal: memoryview,
        survivors: Sequence[str],
        dropped: Sequence[str],
        accused: Collection[str],
    ) -> None:
        """`accused` are the peers that `site` has complained of."""

    def open(
        self,
        keys: Mapping[str, bytes],
        survivors: Sequence[str],
        dropped: Sequence[str],
        reveals: Mapping[str, bytes],
    ) -> Words: ...


@dataclass(frozen=True)
class Backend:
    """The code of a back end. `five_trips` makes the coordinator's machine for one sum."""

    name: str
    site: Callable[[SumSpec, str], Protector]
    coordinator: Callable[[SumSpec], Accumulator]
    five_trips: Callable[[SumSpec, "Backend", Exclusions], "PhasedSum"]
    forms: tuple[Form, ...] = (Form.FIVE_TRIPS,)
