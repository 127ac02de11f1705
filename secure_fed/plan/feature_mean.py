"""A first step of COPA and GALA on frozen features, which sums each site's mean features.

The adaptation after the last sum compares this with the target's mean, to tell a shift of all
features from a change of class shares.
"""

from secure_fed.plan.steps import Step, Summand
from secure_fed.plan.terms import Terms
from secure_fed.study.keys.backbones import FIXED_LENGTH, LINEAR

FEATURE_MEAN = "feature_mean"

# Over yes-or-no inputs, a finer grid could show each site's own divisor in the total.
_RESOLUTION = 2**-8


def feature_mean_steps(terms: Terms) -> list[Step]:
    """Return the step if the head will be adapted. Under DP, noise would drown the shift."""
    is_adapted = terms.target is not None and (
        terms.data.kind != "table" if terms.target.adapt is None else terms.target.adapt
    )
    if terms.private or not (is_adapted and terms.has_fixed_features) or terms.model.name == LINEAR:
        return []
    mean = Summand(FEATURE_MEAN, (terms.network.width,), FIXED_LENGTH, resolution=_RESOLUTION)
    return [Step(FEATURE_MEAN, "each site's mean features", [mean], rounds=(1,))]
