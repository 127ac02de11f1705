"""Put a method's halves together: the same way in a simulation, a deployment and a rehearsal."""

from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.pixel_extractor import extractor_for
from secure_fed.learning.trainer import OnBatch, SgdTrainer, Trainer, ignore_batch
from secure_fed.plan.plan import Plan
from secure_fed.privacy.account import Account
from secure_fed.privacy.extractor import PrivateExtractor, PrivatePixelExtractor
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.runtime.coordinator_half import CoordinatorHalf, CoordinatorMethod, Stage
from secure_fed.runtime.held_out import held_out_stages
from secure_fed.runtime.rows import SiteRows
from secure_fed.runtime.site_half import SiteHalf, SiteMethod


def site_half(
    plan: Plan,
    name: str,
    parts: tuple[Rows, Rows],
    account: Account | None,
    seed: int | None,
    on_batch: OnBatch = ignore_batch,
) -> SiteHalf:
    """Build a method's half at a site.

    `parts` holds the training rows and the held-out rows. Under DP, `seed` is not used.
    """
    if plan.private != (account is not None):
        raise ValueError("a site keeps an account exactly when its plan has DP")
    parts = parts[0].as_tensors(), parts[1].as_tensors()
    kind: type[SiteHalf] = plan.declaration.half("site")
    if not issubclass(kind, SiteMethod):
        return kind(plan, name, SiteRows(plan, name, parts, None, None, account))
    trainer: Trainer = SgdTrainer(plan, name, seed, on_batch)
    if account:
        from secure_fed.privacy.trainer import PrivateTrainer  # Opacus takes seconds to load

        trainer = PrivateTrainer(plan, plan.training_rows(name), account, on_batch)
    private = PrivatePixelExtractor if plan.task.has_masks else PrivateExtractor
    extractor = private(plan) if account else extractor_for(plan)
    return kind(plan, name, extractor, SiteRows(plan, name, parts, extractor, trainer, account))


def coordinator_half(
    plan: Plan, target: Tensor | None, on_batch: OnBatch = ignore_batch
) -> CoordinatorHalf:
    """Build a method's half at the coordinator. It gets the target's inputs, never labels."""
    kind: type[CoordinatorHalf] = plan.declaration.half("coordinator")
    target = None if plan.private_target else target  # so the method cannot broadcast it
    if not issubclass(kind, CoordinatorMethod):
        return kind(plan, target)
    return kind(plan, target, SgdTrainer(plan, COORDINATOR, plan.seed, on_batch))


def stages_of(half: CoordinatorHalf) -> list[Stage]:
    """Return the stages of a round that may ask for a sum or change the model, in order."""
    return [*half.script(), *held_out_stages(half)]
