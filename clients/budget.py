"""A site's durable privacy budget: a cap for each data set, and what each run has spent.

A run's whole (ε, δ) is charged when it is approved, and is never refunded. Runs add, in ε and
in δ alike, so all of a data set's runs together are private at its cap's (ε, δ).
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from secure_fed.clients.identity_store import Charge, IdentityRecords, IdentityStore
from secure_fed.errors import InputError

UNNAMED = "(unnamed)"


def total(values: list[float]) -> float:
    """Add in decimal, so that three runs at 0.1 fit a cap of 0.3."""
    return float(sum(Decimal(repr(value)) for value in values))


class Budget:
    """A site's caps and charges. Every method raises `InputError` if its store is damaged.

    `uncapped` are the data sets that the site has declared to need no cap, although others have.
    """

    def __init__(self, path: Path, uncapped: Collection[str] = ()) -> None:
        self._store, self._uncapped = IdentityStore(path), uncapped
        self.folder = self._store.path.parent

    def caps(self) -> dict[str, tuple[float, float]]:
        """Return each data set's cap on ε and δ."""
        return self._store.read().caps

    def charges(self) -> list[Charge]:
        """Return what each run has cost, oldest first."""
        return self._store.read().charges

    def repair(self) -> list[Path]:
        """Rebuild a damaged budget from its spare. Returns where the old files are kept."""
        return self._store.repair()

    def set_cap(self, dataset: str, epsilon: float, delta: float, *, may_raise: bool) -> None:
        """Cap all of a data set's runs together, those already charged included."""
        if not 0 < epsilon < math.inf or not 0 < delta < 1:
            raise InputError(
                "a cap needs a finite --epsilon above 0, and a --delta between 0 and 1"
            )
        with self._store.transaction() as records:
            old = records.caps.get(dataset, (math.inf, 1))
            if (epsilon > old[0] or delta > old[1]) and not may_raise:
                raise InputError(
                    f"{dataset} is capped at ε = {old[0]:g}, δ = {old[1]:g}; "
                    "add --force to raise that"
                )
            records.caps[dataset] = float(epsilon), float(delta)

    def check(self, charge: Charge, promised: Sequence[Charge] = ()) -> None:
        """Raise if `charge` would be refused, once the `promised` charges had been made too."""
        records = self._store.read()
        paid = {each.folder for each in records.charges}
        records.charges.extend(each for each in promised if each.folder not in paid)
        _fits(records, charge, self._uncapped)

    def charge(self, charge: Charge) -> None:
        """Charge a run. Charging one approval again, as a restarted site does, changes nothing."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        epsilon, delta = float(charge.epsilon), float(charge.delta)  # as they will be read back
        with self._store.transaction() as records:
            if _fits(records, charge, self._uncapped):
                records.charges.append(replace(charge, epsilon=epsilon, delta=delta, time=now))


def _fits(records: IdentityRecords, charge: Charge, uncapped: Collection[str]) -> bool:
    """Whether the charge is still to be made. Raises if it may not be."""
    caps, name = records.caps, charge.dataset
    if paid := next((c for c in records.charges if c.approval == charge.approval), None):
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
        if caps and name not in uncapped:  # else a slip of the finger would get round every cap
            raise InputError(
                f"this site has caps, and none for the data set {name}; give --dataset one of "
                f"{', '.join(caps)}, or add it with `secure-fed budget`"
            )
        return True
    if charge.epsilon == math.inf:
        raise InputError(f"{name} has a cap, and this study has no DP; set privacy.epsilon")
    spent = [(c.epsilon, c.delta) for c in records.charges if c.dataset == name]
    for column, (symbol, asked) in enumerate((("ε", charge.epsilon), ("δ", charge.delta))):
        earlier, cap = [row[column] for row in spent], caps[name][column]
        if total([*earlier, asked]) > cap:
            raise InputError(
                f"this run needs {symbol} = {asked:g}, and {name} has spent {total(earlier):g} "
                f"of its cap of {cap:g}; ask for a smaller one, or raise the cap"
            )
    return True
