"""A site's durable privacy budget: a cap for each data set, and what each run has spent.

A run's whole (ε, δ) is charged when it is approved, and is never refunded. Runs add, in ε and
in δ alike, so all of a data set's runs together are private at its cap's (ε, δ).
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from secure_fed.clients.budget_file import Books, BudgetFile, Charge
from secure_fed.clients.joined import Joined, records_in
from secure_fed.errors import InputError

__all__ = ["BUDGET_FILE", "UNNAMED", "Budget", "Charge", "check_records", "total"]

BUDGET_FILE = "budget.sqlite"
UNNAMED = "(unnamed)"


def total(values: list[float]) -> float:
    """In decimal, so that three runs at 0.1 fit a cap of 0.3."""
    return float(sum(Decimal(repr(value)) for value in values))


class Budget:
    """Every method raises if the budget is damaged, or was once there and is gone."""

    def __init__(self, path: Path) -> None:
        self._file = BudgetFile(path)

    def caps(self) -> dict[str, tuple[float, float]]:
        """Each data set's cap on ε and δ."""
        with self._file.opened() as books:
            return books.caps

    def charges(self) -> list[Charge]:
        """Oldest first."""
        with self._file.opened() as books:
            return books.charges

    def runs(self) -> dict[str, str]:
        """Each run joined, and the approval that was spent on it."""
        with self.joining() as runs:
            return runs

    @contextmanager
    def joining(self) -> Iterator[dict[str, str]]:
        """`runs`, under the budget's lock. What the block adds is kept, unless it raises."""
        with self._file.opened() as books:
            yield books.runs

    def repair(self) -> list[Path]:
        """Rebuild a damaged budget from its spare. Returns where the old files are kept."""
        return self._file.repair()

    def set_cap(self, dataset: str, epsilon: float, delta: float, *, may_raise: bool) -> None:
        """Cap all of a data set's runs together, those already charged included."""
        if not 0 < epsilon < math.inf or not 0 < delta < 1:
            raise InputError(
                "a cap needs a finite --epsilon above 0, and a --delta between 0 and 1"
            )
        with self._file.opened() as books:
            old = books.caps.get(dataset, (math.inf, 1))
            if (epsilon > old[0] or delta > old[1]) and not may_raise:
                raise InputError(
                    f"{dataset} is capped at ε = {old[0]:g}, δ = {old[1]:g}; "
                    "add --force to raise that"
                )
            books.caps[dataset] = float(epsilon), float(delta)

    def check(self, charge: Charge) -> None:
        """Raise if `charge` would be refused."""
        with self._file.opened() as books:
            _fits(books, charge)

    def charge(self, charge: Charge) -> None:
        """Charging one approval again, as a restarted site does, changes nothing."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        epsilon, delta = float(charge.epsilon), float(charge.delta)  # as they will be read back
        with self._file.opened() as books:
            if _fits(books, charge):
                books.charges.append(replace(charge, epsilon=epsilon, delta=delta, time=now))


def check_records(home: Path) -> None:
    """Refuse an identity whose budget and records of runs are damaged, or disagree."""
    budget = home / BUDGET_FILE
    # Records are read first: a run that another process joins meanwhile was charged before.
    records = {path: Joined.read(path) for path in records_in(home)}
    paid = {charge.approval for charge in Budget(budget).charges()}
    for path, record in records.items():
        if record.approval not in paid:
            raise InputError(
                f"{budget} lacks the charge for the run that {path} records; restore both from "
                "the latest backup, or delete the record to leave that run uncounted"
            )


def _fits(books: Books, charge: Charge) -> bool:
    """Whether the charge is still to be made. Raises if it may not be."""
    caps, name = books.caps, charge.dataset
    if paid := next((c for c in books.charges if c.approval == charge.approval), None):
        if paid.dataset != name:
            raise InputError(
                f"this run was charged to the data set {paid.dataset}; give the same --dataset"
            )
        if charge.epsilon > paid.epsilon or charge.delta > paid.delta:
            raise InputError(
                f"the approval in {charge.folder} paid for ε = {paid.epsilon:g}, δ = "
                f"{paid.delta:g}, and this study costs more; approve it with another --out"
            )
        return False
    if name not in caps:
        if caps:  # else a slip of the finger would get round every cap
            raise InputError(
                f"this site has caps, and none for the data set {name}; give --dataset one of "
                f"{', '.join(caps)}, or add it with `secure-fed budget`"
            )
        return True
    if charge.epsilon == math.inf:
        raise InputError(f"{name} has a cap, and this study has no DP; set privacy.epsilon")
    spent = [(c.epsilon, c.delta) for c in books.charges if c.dataset == name]
    for column, (symbol, asked) in enumerate((("ε", charge.epsilon), ("δ", charge.delta))):
        earlier, cap = [row[column] for row in spent], caps[name][column]
        if total([*earlier, asked]) > cap:
            raise InputError(
                f"this run needs {symbol} = {asked:g}, and {name} has spent {total(earlier):g} "
                f"of its cap of {cap:g}; ask for a smaller one, or raise the cap"
            )
    return True
