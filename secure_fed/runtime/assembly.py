"""Put a method's halves together: the same way in a simulation, a deployment and a rehearsal."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from secure_fed.arrays import Array, of_kind
from secure_fed.data.rows import Rows
from secure_fed.plan.method import Method
from secure_fed.plan.plan import Plan
from secure_fed.privacy.account import Account
from secure_fed.runtime.coordinator_half import CoordinatorHalf, Stage
from secure_fed.runtime.held_out import held_out_stages
from secure_fed.runtime.rows import SiteRows
from secure_fed.runtime.site_half import SiteHalf

if TYPE_CHECKING:
    from secure_fed.learning.trainer import OnBatch


def site_half(
    plan: Plan,
    name: str,
    parts: tuple[Rows[Any], Rows[Any]],
    account: Account | None,
    seed: int | None,
    on_batch: OnBatch | None = None,
) -> SiteHalf:
    """Build a method's half at a site.

    `parts` holds the training rows and the held-out rows. Under DP, `seed` is not used.
    """
    if plan.private != (account is not None):
        raise ValueError("a site keeps an account exactly when its plan has DP")
    train, held_out = (own.as_tensors() if plan.uses_torch else own.as_arrays() for own in parts)
    if isinstance(plan.declaration, Method):
        from secure_fed.runtime.network_assembly import site_method  # it imports torch

        return site_method(plan, name, (train, held_out), account, seed, on_batch)
    kind: type[SiteHalf] = plan.declaration.half("site")
    return kind(plan, name, SiteRows(plan, name, (train, held_out), None, None, account))


def coordinator_half(
    plan: Plan, target: Array | None, on_batch: OnBatch | None = None
) -> CoordinatorHalf:
    """Build a method's half at the coordinator. It gets the target's inputs, never labels."""
    target = None if plan.private_target else target  # so the method cannot broadcast it
    x = None if target is None else of_kind(target, tensor=plan.uses_torch)
    if isinstance(plan.declaration, Method):
        from secure_fed.runtime.network_assembly import coordinator_method

        return coordinator_method(plan, x, on_batch)
    kind: type[CoordinatorHalf] = plan.declaration.half("coordinator")
    return kind(plan, x)


def stages_of(half: CoordinatorHalf) -> list[Stage]:
    """Return the stages of a round that may ask for a sum or change the model, in order."""
    return [*half.script(), *held_out_stages(half)]
