"""Give the halves of a method that trains a network their extractor and their trainer."""

from typing import Any

from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.pixel_extractor import extractor_for
from secure_fed.learning.trainer import OnBatch, SgdTrainer, Trainer, ignore_batch
from secure_fed.plan.plan import Plan
from secure_fed.privacy.account import Account
from secure_fed.privacy.extractor import PrivateExtractor, PrivatePixelExtractor
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.runtime.coordinator_method import CoordinatorMethod
from secure_fed.runtime.rows import SiteRows
from secure_fed.runtime.site_method import SiteMethod


def site_method(
    plan: Plan,
    name: str,
    parts: tuple[Rows[Any], Rows[Any]],
    account: Account | None,
    seed: int | None,
    on_batch: OnBatch | None,
) -> SiteMethod:
    """Build the method's half at a site, as `assembly.site_half` describes."""
    kind: type[SiteMethod] = plan.declaration.half("site")
    on_batch = on_batch or ignore_batch
    trainer: Trainer = SgdTrainer(plan, name, seed, on_batch)
    if account:
        from secure_fed.privacy.trainer import PrivateTrainer  # Opacus takes seconds to load

        trainer = PrivateTrainer(plan, plan.training_rows(name), account, on_batch)
    private = PrivatePixelExtractor if plan.task.has_masks else PrivateExtractor
    extractor = private(plan) if account else extractor_for(plan)
    return kind(plan, name, extractor, SiteRows(plan, name, parts, extractor, trainer, account))


def coordinator_method(
    plan: Plan, target: Tensor | None, on_batch: OnBatch | None
) -> CoordinatorMethod:
    """Build the method's half at the coordinator."""
    kind: type[CoordinatorMethod] = plan.declaration.half("coordinator")
    return kind(plan, target, SgdTrainer(plan, COORDINATOR, plan.seed, on_batch or ignore_batch))
