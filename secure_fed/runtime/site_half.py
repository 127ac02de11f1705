"""The base class of a method's code at a site."""

from functools import partial

from secure_fed.arrays import Named
from secure_fed.plan.terms import Terms
from secure_fed.plan.view import PROPENSITY
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.runtime.rows import SiteRows


class SiteHalf:
    """The base class of a method's code at a site.

    A subclass has a function `name(self, given, memory)` for each declared step, which takes a
    `StepInput` and returns exactly the step's summands, by name. It keeps any state in `memory`, a
    dictionary of tensors. A change to that lasts only if this site was in the sum that opened.

    Attributes:
        terms: The study's public values.
        options: The method's own section of the study.
        name: This site's name.
        rows: The `SiteRows`, which is the only way to this site's data.
        sites: The number of sites.
    """

    def __init__(self, terms: Terms, name: str, rows: SiteRows) -> None:
        self.terms, self.options, self.name = terms, terms.options, name
        self.rows, self.sites = rows, len(terms.sites)

    def contribute(self, step: str, given: StepInput, memory: Named) -> Named:
        """Return this site's summands for a step. The runtime calls this."""
        self.prepare(given)
        work = partial(getattr(self, step), given, memory)
        return self.rows.run_step(step, given.round, memory, work)

    def prepare(self, given: StepInput) -> None:
        """Give the rows any weights that the broadcast sets. The runtime calls this."""
        if self.terms.view and self.terms.view.propensity:
            self.rows.weigh(given.notes[PROPENSITY])
