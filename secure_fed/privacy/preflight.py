"""All that can be checked about a site's DP before any of its data is read."""

import logging

from secure_fed.plan.plan import Plan
from secure_fed.privacy.accounting import PrivacyPlan, plan_privacy

log = logging.getLogger("secure_fed")


def privacy_plan(plan: Plan, site: str) -> PrivacyPlan | None:
    """None without DP. It refuses what DP cannot cover. Only a user's network needs torch."""
    if not plan.private:
        return None
    if plan.model.extractor:
        from secure_fed.privacy.independence import check_independent

        check_independent(plan)
    rows, delta = plan.sites[site].rows, plan.privacy.delta
    if delta * rows >= 1:
        log.warning(
            "privacy.delta is %g, not below 1/rows for %s, so it would allow a row to be "
            "published; lower it to %.0e or less",
            *(delta, site, 0.1 / rows),
        )
    return plan_privacy(plan, site)
