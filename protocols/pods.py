"""Two groups of sites whose sums can never be solved for fewer than three sites.

Sums over freely changing groups are linear equations in the sites' values, and enough
rounds solve them (So et al., 2023). So sites are tied into fixed pods of three or more, and only
whole pods move: every equation gives the members of a pod the same coefficient.

A sum over whoever is present would break that, since it could hold a part of a pod. So a study
has groups in every round or in none, and `allows_groups` says which.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import pairwise

from secure_fed.protocols.derive import digest
from secure_fed.protocols.messages import MIN_SITES

Pod = tuple[str, ...]


def form_pods(sites: Sequence[str]) -> tuple[Pod, ...]:
    """Split the sites, in name order, into as many pods of three or more as they fill."""
    ordered, count = tuple(sorted(sites)), max(1, len(sites) // MIN_SITES)
    cuts = (number * len(ordered) // count for number in range(count + 1))
    return tuple(ordered[start:stop] for start, stop in pairwise(cuts))


def smallest_pod(sites: Sequence[str]) -> int:
    """Return the fewest sites in any total that group sums give, alone or by subtraction."""
    return min(map(len, form_pods(sites)))


def allows_groups(sites: int, threshold: int) -> bool:
    """Whether two pods stay whole, whichever sites a sum at this threshold may lack."""
    return sites // MIN_SITES - (sites - threshold) >= 2


@dataclass(frozen=True)
class Groups:
    """One round's two groups, and the pods of which they are made."""

    members: tuple[frozenset[str], frozenset[str]]
    pods: tuple[Pod, ...]

    def share(self, site: str) -> tuple[float, float]:
        """Return, for each group, 1 if the site is in it and otherwise 0."""
        return self.sizes({site})

    def sizes(self, survivors: Set[str]) -> tuple[float, float]:
        """Count how many of the survivors are in each group."""
        first, second = (float(len(group & survivors)) for group in self.members)
        return first, second

    def admits(self, survivors: Set[str]) -> bool:
        """Whether each pod is wholly in or wholly out, and each group keeps one."""
        whole = all(len({site in survivors for site in pod}) == 1 for pod in self.pods)
        return whole and min(self.sizes(survivors)) > 0


def form_groups(sites: Sequence[str], present: Set[str], seed: int, round_: int) -> Groups:
    """Deal the pods that are wholly `present` into this round's two groups.

    A site outside both groups adds zeros, and so still counts toward the threshold. With fewer
    than two whole pods a group is empty, and no set of survivors is admitted.
    """
    pods = [pod for pod in form_pods(sites) if set(pod) <= present]
    pods.sort(key=lambda pod: digest("pod order", seed, round_, pod))
    one, other = (frozenset(site for pod in pods[side::2] for site in pod) for side in (0, 1))
    return Groups((one, other), tuple(pods))
