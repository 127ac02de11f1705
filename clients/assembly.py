"""Put a site together from its parts: the same way in a simulation and in a deployment."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from secure_fed.clients.dataset import SiteData
from secure_fed.clients.methods import METHODS
from secure_fed.clients.methods.base import SiteMethod
from secure_fed.learning.trainer import SgdTrainer, TrainingJob
from secure_fed.schema.settings import Settings

if TYPE_CHECKING:
    from secure_fed.privacy.accounting import PrivacyPlan

# Opacus takes seconds to load, so only a study with DP imports what needs it.


def privacy_plan(settings: Settings, name: str) -> "PrivacyPlan | None":
    """Refuses what DP cannot cover. It reads no data."""
    if not settings.private:
        return None
    from secure_fed.privacy.preflight import prepare_privacy

    return prepare_privacy(settings, name)


def build_method(
    folder: Path,
    settings: Settings,
    name: str,
    data: SiteData,
    seed: int | None,
    on_batch: Callable[[TrainingJob, int], None] = lambda job, rows: None,
) -> SiteMethod:
    """`seed` makes training without DP repeatable. Under DP nothing takes it."""
    if not settings.private:
        trainer = SgdTrainer(settings, name, seed, on_batch)
        return METHODS[settings.method](settings, name, data, trainer, None)
    from secure_fed.privacy.account import Account
    from secure_fed.privacy.accounting import plan_privacy
    from secure_fed.privacy.trainer import PrivateTrainer

    account = Account(folder, plan_privacy(settings, name))
    private = PrivateTrainer(settings, name, account, on_batch)
    return METHODS[settings.method](settings, name, data, private, account)
