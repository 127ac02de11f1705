"""`secure-fed budget` shows, caps and repairs a site's privacy budget."""

from pathlib import Path

from secure_fed.clients.budget import Budget, total
from secure_fed.clients.identity_store import BUDGET_FILE
from secure_fed.errors import InputError
from secure_fed.study.identities import load_identity

_DEFAULT_DELTA = 1e-4  # This allows ten runs at a study's default δ.


def repair_budget(identity: Path) -> list[str]:
    """Rebuild the budget or its spare copy from the other, and return the lines to print."""
    load_identity(identity)
    kept = Budget(identity / BUDGET_FILE).repair()
    return [f"The file as it was is kept as {path}" for path in kept]


def show_budget(
    identity: Path, dataset: str | None, epsilon: float | None, delta: float | None, *, force: bool
) -> list[str]:
    """Set a cap if one is given, and return lines that say what each data set has spent."""
    load_identity(identity)
    budget = Budget(identity / BUDGET_FILE)
    if epsilon is not None or delta is not None:
        old_epsilon, old_delta = budget.caps().get(dataset or "", (None, _DEFAULT_DELTA))
        epsilon = old_epsilon if epsilon is None else epsilon
        if not dataset or epsilon is None:
            raise InputError(
                "a cap needs a data set's name and an ε; write: budget NAME --epsilon 8"
            )
        budget.set_cap(dataset, epsilon, old_delta if delta is None else delta, may_raise=force)
    caps, charges, lines = budget.caps(), budget.charges(), []
    for name in dict.fromkeys([*caps, *(charge.dataset for charge in charges)]):
        if dataset not in (None, name):
            continue
        runs = [charge for charge in charges if charge.dataset == name]
        spent = f"ε = {total([r.epsilon for r in runs]):g}, δ = {total([r.delta for r in runs]):g}"
        cap = "no cap"
        if name in caps:
            cap = f"the cap is ε = {caps[name][0]:g}, δ = {caps[name][1]:g}"
        lines.append(f"{name}: spent {spent}; {cap}")
        lines += [
            f"  {run.time}  ε = {run.epsilon:g}, δ = {run.delta:g}  "
            f"study {run.study[:12]}  {run.folder}"
            for run in runs
        ]
    return lines or ["Nothing is capped or spent. To set a cap: budget NAME --epsilon 8"]
