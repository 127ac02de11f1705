"""Under shared noise, keep a site's totals from its method, and send them straight to the sum.

Such a total has only a share of its noise. If a method scaled it, kept it or sent it again, ε would
not hold. So the method gets a stand-in of the same shape, which numbers the total's values. It may
cut that up or reshape it. The values take their numbers' places once the method has returned.
"""

import torch
from torch import Tensor

from secure_fed.learning.extractor import Tensors
from secure_fed.plan.declaration import DeclarationError
from secure_fed.plan.steps import Step


class Withheld:
    """Holds one step's totals while the method works with stand-ins for them."""

    def __init__(self, method: str) -> None:
        self._method, self._totals = method, Tensors()

    def __contains__(self, release: str) -> bool:
        return release in self._totals

    def keep(self, release: str, total: Tensor) -> None:
        """Hold a release's total until `fill` is called."""
        self._totals[release] = total

    def stand_in(self, release: str) -> Tensor:
        """Return what the method gets in place of a total: the index of each of its values."""
        total = self._totals[release]
        return torch.arange(total.numel(), dtype=torch.float64).view(total.shape)

    def fill(self, step: Step, values: Tensors) -> Tensors:
        """Replace the stand-ins by the totals. Each value must be sent exactly once."""
        totals, self._totals, filled = self._totals, {}, dict(values)
        for release in (each for each in step.releases if each.sensitivity != 0 and not each.local):
            names = [each.name for each in step.sums if step.release_of(each) is release]
            total = totals.get(release.name, torch.zeros(0)).flatten()
            numbers = torch.cat([torch.zeros(0), *(values[name].flatten() for name in names)])
            if not numbers.double().sort().values.equal(torch.arange(len(total)).double()):
                raise DeclarationError(
                    self._method,
                    f"in the step {step.name}, the site does not send the total of {release.name} "
                    "as it is; send it unchanged, or remove supports_shared_noise",
                )
            filled |= {name: total[values[name].long()] for name in names}
        return filled
