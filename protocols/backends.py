"""The back ends of secure aggregation, by the name that a study uses, with the facts of each.

No other file asks which back end it has. It asks for one of these facts.
"""

import math
from dataclasses import dataclass
from pkgutil import resolve_name

from secure_fed.extras import needing_extras
from secure_fed.protocols.backend import Backend
from secure_fed.protocols.transitions import Form, form_of


@dataclass(frozen=True)
class BackendFacts:
    """What plans, policies and reports need to know of a back end, without loading it."""

    name: str
    home: str  # "module:name" of its `Backend`; only those who use TenSEAL wait for it to load
    unseen: str  # the back end of a sum whose whole total no site may see
    how: str = ""  # why the coordinator cannot read an upload; empty if it can
    caveats: tuple[str, ...] = ()
    upload_bytes: float = 4  # for each value
    request_bytes: float = 0  # for each value, at most, when a site is asked to open a total
    forms: tuple[Form, ...] = (Form.FIVE_TRIPS,)
    # Whether the total is taken modulo the word, so that a value of 16 bits takes half the bytes
    # and noise may wrap round.
    is_modular: bool = True
    # A site stops helping to open totals once it has found this many bad in a run. Whether a
    # crafted total passes can depend on one upload, so each refusal may tell a hostile coordinator
    # about a bit of it. Yet any peer can cause refusals, and the search for it needs a few.
    max_bad_totals: float = math.inf
    is_opened_by_sites: bool = False  # they then check each total before the coordinator has it

    @property
    def protects(self) -> bool:
        """Whether one site's upload is hidden from the coordinator."""
        return bool(self.how)

    def form(self, threshold: int, sites: int) -> Form:
        """Return the form that this back end's sums take at this threshold."""
        return form_of(self.forms, threshold, sites)

    def load(self) -> Backend:
        """Import and return the back end's code."""
        with needing_extras(f"the back end {self.name}"):
            backend: Backend = resolve_name(self.home)
        return backend


_ALL = (
    BackendFacts(
        "masked",
        "secure_fed.protocols.masked.double_masking:MASKED",
        unseen="masked",
        how="each upload is masked, and the masks come off only in the sum",
        forms=tuple(Form),
    ),
    BackendFacts(
        "ckks",
        "secure_fed.protocols.ckks.backend:CKKS",
        unseen="masked",  # an opener could subtract itself from a group, or read tested counts
        how="each upload is encrypted under a key that only the sites hold, and they open nothing "
        "but the sum",
        caveats=("With ckks the sites share one key: one that colludes can read every upload.",),
        upload_bytes=8.06,
        request_bytes=17,
        is_modular=False,
        max_bad_totals=8,
        is_opened_by_sites=True,
    ),
    BackendFacts(
        "plain",
        "secure_fed.protocols.plain:PLAIN",
        unseen="plain",
        caveats=("The back end is plain: the coordinator sees every site's update.",),
    ),
)
BACKENDS = {facts.name: facts for facts in _ALL}
DEFAULT = _ALL[0].name
NAMES = tuple(BACKENDS)
PROTECTED = tuple(facts.name for facts in _ALL if facts.protects)


def backend_for(name: str) -> Backend:
    """Import and return the back end of this name."""
    return BACKENDS[name].load()
