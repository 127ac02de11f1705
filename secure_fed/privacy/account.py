"""A site's account for one run: it holds the site to its plan, across restarts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from secure_fed.errors import InputError
from secure_fed.plan.mechanisms import Mechanism
from secure_fed.plan.plan import Plan
from secure_fed.privacy.accounting import PrivacyPlan, plan_privacy
from secure_fed.privacy.randomness import SecureRandom
from secure_fed.storage import read_json, write_json

FORMAT = 1


class BudgetSpentError(Exception):
    pass


class Account:
    def __init__(self, folder: Path, plan: PrivacyPlan) -> None:
        self.plan, self.random = plan, SecureRandom()
        self.path = folder / "privacy-account.json"
        self._spent: dict[str, list[int]] = {}  # release -> the rounds in which it was computed
        if self.path.exists():
            stored = read_json(self.path, FORMAT).get("spent")
            try:
                self._spent = msgspec.convert(stored, dict[str, list[int]])
            except msgspec.ValidationError:
                raise InputError(f"{self.path} is damaged; restore it from a backup") from None

    def spend(self, name: str, round_: int) -> Mechanism:
        """Call before computing. A round's share is spent once, whether or not it is sent."""
        release, spent = self.plan[name], self._spent.setdefault(name, [])
        if round_ not in release.rounds or round_ in spent:
            raise BudgetSpentError(f"the plan has no further {name} release in round {round_}")
        spent.append(round_)
        write_json(self.path, {"format": FORMAT, "spent": self._spent}, mode=0o600)
        return release

    def noised(self, name: str, round_: int, exact: Callable[[], Tensor]) -> Tensor:
        """Spend the release, and add this site's noise to what `exact` gives."""
        release = self.spend(name, round_)
        deviation = release.own_multiplier * release.sensitivity
        total = exact().to("cpu", torch.float64, copy=True).contiguous()
        if release.shares > 1:  # it is to be rounded once, onto the sum's grid
            return total.add_(self.random.normal(total.numel()).view_as(total), alpha=deviation)
        return self.random.add_noise(total, deviation)

    def so_far(self) -> list[dict[str, Any]]:
        """For the ledger: the noise that this site has added, from which ε can be recomputed."""
        return [
            {
                "release": release.name,
                "sensitivity": release.sensitivity,
                "noise_multiplier": release.own_multiplier,
                "sampling_rate": release.sampling_rate,
                "count": release.per_round * len(self._spent.get(release.name, ())),
            }
            for release in self.plan.releases
        ]


def account_for(folder: Path, plan: Plan, site: str) -> Account | None:
    """The account that the site keeps in `folder`; None without DP."""
    return Account(folder, plan_privacy(plan, site)) if plan.private else None
