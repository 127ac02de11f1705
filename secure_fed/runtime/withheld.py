"""Under shared noise, keep a site's totals from its method, and send them straight to the sum.

Such a total has only a share of its noise. If a method scaled it, kept it or sent it again, ε would
not hold. So the method gets a stand-in of the same shape, which numbers the total's values. It may
cut that up or reshape it. The values take their numbers' places once the method has returned.
"""

import math
from typing import Any

import numpy as np

from secure_fed.arrays import Array, Named, as_array, like
from secure_fed.plan.declaration import DeclarationError
from secure_fed.plan.steps import Step


class Withheld:
    """Holds one step's totals while the method works with stand-ins for them."""

    def __init__(self, method: str) -> None:
        self._method, self._totals = method, Named()

    def __contains__(self, release: str) -> bool:
        return release in self._totals

    def keep(self, release: str, total: Array) -> None:
        """Hold a release's total until `fill` is called."""
        self._totals[release] = total

    def stand_in(self, release: str) -> Any:
        """Return what the method gets in place of a total: the index of each of its values."""
        total = self._totals[release]
        places = np.arange(math.prod(total.shape), dtype=np.float64)
        return like(total, places.reshape(total.shape))

    def fill(self, step: Step, values: Named) -> Named:
        """Replace the stand-ins by the totals. Each value must be sent exactly once."""
        totals, self._totals, filled = self._totals, {}, dict(values)
        for release in (each for each in step.releases if each.sensitivity != 0 and not each.local):
            names = [each.name for each in step.sums if step.release_of(each) is release]
            total = as_array(totals.get(release.name, np.zeros(0))).ravel()
            places = {name: as_array(values[name]) for name in names}
            numbers = np.concatenate([np.zeros(0), *(own.ravel() for own in places.values())])
            if not np.array_equal(np.sort(numbers), np.arange(len(total))):
                raise DeclarationError(
                    self._method,
                    f"in the step {step.name}, the site does not send the total of {release.name} "
                    "as it is; send it unchanged, or remove supports_shared_noise",
                )
            filled |= {k: like(values[k], total[own.astype(np.intp)]) for k, own in places.items()}
        return filled
