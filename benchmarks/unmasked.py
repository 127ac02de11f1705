"""A method's two halves joined by plain addition, for simulations of thousands of studies.

The rows, the clipping and the noise are the real ones. Only the protocol is left out, which
changes no value but for rounding.
"""

import numpy as np
import torch

from secure_fed import Study
from secure_fed.data.rows import Rows
from secure_fed.plan.results import Table
from secure_fed.privacy.account import Account
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.runtime.assembly import coordinator_half, site_half
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.runtime.coordinator_half import OpenedSum, with_verdicts


class _UnlimitedAccount(Account):
    def spend(self, name, round_):
        return self.plan[name]


class _Round:
    def __init__(self, plan, sites, coordinator):
        self._plan, self._sites, self._coordinator = plan, sites, coordinator
        self.number = self.sums = 0
        self._memories = {name: {} for name in sites}

    def secure_sum(self, name):
        step = next(step for step in self._plan.steps if step.name == name)
        if not step.is_due(self.number):
            return None
        given = StepInput.of(self._coordinator.broadcast(step), self.number, b"", {}, None)
        parts = [s.contribute(name, given, self._memories[s.name]) for s in self._sites.values()]
        self.sums += 1
        total = {each.name: sum(part[each.name] for part in parts) for each in step.sums}
        return OpenedSum(with_verdicts(step, total), tuple(self._sites))


def plan_for(method, data, rows, keys=None):
    """`data` is the study's `[data]`, and `rows` each site's number of them."""
    sites = {f"site{number}": {"rows": count} for number, count in enumerate(rows)}
    study = Study({"method": method, "sites": sites, "data": {"kind": "table"} | data})
    return study.replace(keys or {}).compiled.plan


def rows_of(columns, y, patients=None):
    """`columns` maps names to values, or to the places of categories."""
    x = np.stack([columns[name] for name in sorted(columns)], 1).astype(np.float64)
    return Rows(torch.tensor(x), torch.tensor(y), patients=patients)


def coordinated(plan, rows, earlier=None):
    """The coordinator's half after the run, and the number of sums. `rows` has each site's.

    `earlier` is the solver of the fit that the plan's `weights` name, if they name one.
    """
    sites = {}
    for name, own in zip(plan.sites, rows, strict=True):
        account = _UnlimitedAccount(plan_privacy(plan, name)) if plan.private else None
        sites[name] = site_half(plan, name, (own, own), account, None)
    coordinator = coordinator_half(plan, None)
    if earlier:
        coordinator.weigh_by(earlier)
    round_ = _Round(plan, sites, coordinator)
    while round_.number < plan.rounds and not (round_.number and coordinator.finished):
        round_.number += 1
        for stage in coordinator.script():
            stage(round_)
    return coordinator, round_.sums


def run(plan, rows):
    """The method's results, and the number of sums that it took."""
    coordinator, sums = coordinated(plan, rows)
    return coordinator.results(), sums


def file_in(results, name):
    """The rows of one of the results' files."""
    return next(part.rows for part in results if isinstance(part, Table) and part.file == name)


def coefficients(plan, rows):
    """Each term's estimate, standard error, interval and p; and the number of sums."""
    results, sums = run(plan, rows)
    return {term: numbers for term, *numbers in file_in(results, "coefficients.csv")}, sums
