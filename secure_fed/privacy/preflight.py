"""All that can be checked about a site's DP before any of its data is read."""

import logging

from secure_fed.learning.networks import blueprint
from secure_fed.privacy.accounting import PrivacyPlan, plan_privacy
from secure_fed.privacy.independence import check_independent, check_private
from secure_fed.schema.settings import Settings

log = logging.getLogger("secure_fed")


def prepare_privacy(settings: Settings, site: str) -> PrivacyPlan:
    check_private(blueprint(settings.data, settings.model).trained)
    if settings.model.extractor:
        check_independent(settings)
    rows, delta = settings.sites[site].rows, settings.privacy.delta
    if delta * rows >= 1:
        log.warning(
            "privacy.delta is %g, not below 1/rows for %s, so it would allow a row to be "
            "published; lower it to %.0e or less",
            *(delta, site, 0.1 / rows),
        )
    return plan_privacy(settings, site)
