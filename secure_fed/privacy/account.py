"""A site's account for one run: it holds the site to its plan, across restarts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from secure_fed.arrays import Kind, as_array, like
from secure_fed.ledger.entries import NoiseRecord
from secure_fed.plan.mechanisms import Mechanism
from secure_fed.plan.plan import Plan
from secure_fed.privacy.accounting import PrivacyPlan, plan_privacy
from secure_fed.privacy.randomness import SecureRandom


class BudgetSpentError(Exception):
    pass


class Account:
    """Charges each release to the site's privacy plan, and refuses one that is not due.

    `spent` lists the rounds in which each release was computed. It is changed in place, and the
    caller must store it before anything that was computed leaves the site.
    """

    def __init__(self, plan: PrivacyPlan, spent: dict[str, list[int]] | None = None) -> None:
        self.plan, self.random = plan, SecureRandom()
        self._spent = {} if spent is None else spent

    def spend(self, name: str, round_: int) -> Mechanism:
        """Charge a release before it is computed. It counts whether or not it is then sent."""
        release, spent = self.plan[name], self._spent.setdefault(name, [])
        if round_ not in release.rounds or round_ in spent:
            raise BudgetSpentError(f"the plan has no further {name} release in round {round_}")
        spent.append(round_)
        return release

    def noised(self, name: str, round_: int, exact: Callable[[], Kind]) -> Kind:
        """Spend the release, and add this site's noise to what `exact` gives."""
        release = self.spend(name, round_)
        deviation = release.own_deviation
        found = exact()
        total = np.array(as_array(found), np.float64, order="C")
        if release.shares > 1:  # it is to be rounded once, onto the sum's grid
            total += deviation * self.random.normal(total.size).reshape(total.shape)
            return like(found, total)
        return self.random.add_noise(like(found, total), deviation)

    def so_far(self) -> list[NoiseRecord]:
        """Return the noise added so far, from which a ledger's reader can recompute ε."""
        return [
            NoiseRecord(
                release.name,
                release.sensitivity,
                release.own_multiplier,
                release.sampling_rate,
                count=release.per_round * len(self._spent.get(release.name, ())),
            )
            for release in self.plan.releases
        ]


class PartAccount(Account):
    """The releases of one of several analyses, by their own names. It charges the whole account."""

    def __init__(self, whole: Account, prefix: str) -> None:
        own = (each for each in whole.plan.releases if each.name.startswith(prefix))
        releases = tuple(replace(each, name=each.name.removeprefix(prefix)) for each in own)
        super().__init__(replace(whole.plan, releases=releases))
        self._whole, self._prefix, self.random = whole, prefix, whole.random

    def spend(self, name: str, round_: int) -> Mechanism:
        return self._whole.spend(self._prefix + name, round_)


def account_for(plan: Plan, site: str, spent: dict[str, list[int]] | None = None) -> Account | None:
    """Return the site's account, or None if the plan has no DP."""
    return Account(plan_privacy(plan, site), spent) if plan.private else None
