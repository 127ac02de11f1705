"""Two groups of sites whose sums can never be solved for one site.

Sums over freely changing groups are linear equations in the sites' values, and enough
rounds solve them (So et al., 2023). So sites are tied into fixed pods, and only whole
pods move: every equation gives the members of a pod the same coefficient.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from secure_fed.protocols.derive import digest

Pod = tuple[str, ...]


def form_pods(sites: Sequence[str]) -> tuple[Pod, ...]:
    """Pairs in name order; with an odd number of sites, the last pod has three."""
    ordered = tuple(sorted(sites))
    last = (len(ordered) // 2 - 1) * 2
    return (*(ordered[start : start + 2] for start in range(0, last, 2)), ordered[last:])


@dataclass(frozen=True)
class Groups:
    """`shares[g][site]` is the part of the site's value that goes to group g."""

    shares: tuple[Mapping[str, float], Mapping[str, float]]
    pods: tuple[Pod, ...]

    def share(self, site: str) -> tuple[float, float]:
        return self.shares[0].get(site, 0.0), self.shares[1].get(site, 0.0)

    def sizes(self, survivors: Set[str]) -> tuple[float, float]:
        first, second = (sum(group.get(site, 0.0) for site in survivors) for group in self.shares)
        return first, second

    def admits(self, survivors: Set[str]) -> bool:
        """Each pod is wholly in or wholly out, and each group keeps one."""
        whole = all(len({site in survivors for site in pod}) == 1 for pod in self.pods)
        return whole and min(self.sizes(survivors)) > 0


def form_groups(sites: Sequence[str], present: Set[str], seed: int, round_: int) -> Groups | None:
    """This round's groups, from the pods that are wholly `present`; None if too few are.

    A site outside both groups adds zeros, and so still counts toward the threshold.
    """
    pods = [pod for pod in form_pods(sites) if set(pod) <= present]
    if len(sites) == 3 and pods:
        first, middle, last = pods[0]
        return Groups(({first: 1.0, middle: 0.5}, {middle: 0.5, last: 1.0}), tuple(pods))
    if len(pods) < 2:
        return None
    pods.sort(key=lambda pod: digest("pod order", seed, round_, pod))
    one, other = ({site: 1.0 for pod in pods[side::2] for site in pod} for side in (0, 1))
    return Groups((one, other), tuple(pods))
