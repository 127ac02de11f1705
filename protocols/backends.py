"""The back ends, by the name that a study uses."""

from secure_fed.protocols.backend import Backend
from secure_fed.protocols.masked import MASKED
from secure_fed.protocols.plain import PLAIN

NAMES = ("masked", "ckks", "plain")


def backend_for(name: str) -> Backend:
    """The back end of this name."""
    if name == "ckks":
        from secure_fed.protocols.ckks import CKKS  # only those who use it wait for TenSEAL to load

        return CKKS
    return {"masked": MASKED, "plain": PLAIN}[name]


def for_groups(name: str) -> str:
    """A CKKS opener could subtract itself from a group of two, so groups are masked instead."""
    return "masked" if name == "ckks" else name
