"""Check a site's DP as far as is possible before any of its data is read."""

import logging
import math
from collections.abc import Iterator

from secure_fed.plan.plan import Plan
from secure_fed.privacy.accounting import PrivacyPlan, plan_privacy

log = logging.getLogger("secure_fed")


def privacy_plan(plan: Plan, site: str) -> PrivacyPlan | None:
    """Return the site's privacy plan, or None without DP. Refuse what DP cannot cover."""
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


def warnings_with_noise(plan: Plan) -> Iterator[str]:
    """Yield the plan's warnings, led by one if the noise will swamp the declared rows."""
    if plan.private and (ratio := _noise_over_signal(plan)) > 1:
        can_share = plan.declaration.supports_shared_noise and not plan.shares_noise
        yield (
            f"The noise will swamp the declared {plan.unit}s: over the whole run it is {ratio:.2g} "
            "times the most that they can add. Raise privacy.epsilon, bring more data, "
            f"{'set privacy.noise = shared, ' if can_share else ''}or use a smaller model, such as "
            "one that `init --epsilon` drafts."
        )
    yield from plan.warnings()


def _noise_over_signal(plan: Plan) -> float:
    """Return the main step's noise over its largest possible signal, in L2, over the run."""
    step, variance = plan.main_step, 0.0
    for site in plan.sites:
        main = next((r for r in plan_privacy(plan, site).releases if r.step == step.name), None)
        if main and main.count:
            variance += (main.own_multiplier / main.sampling_rate) ** 2 / main.count
    return math.sqrt(variance * step.size) / sum(map(plan.training_rows, plan.sites))
