"""The back ends, by the name that a study uses."""

from protocols.backend import Backend
from protocols.masked import MASKED
from protocols.plain import PLAIN

NAMES = ("masked", "ckks", "plain")


def backend_for(name: str) -> Backend:
    """For one party, for one run: a back end may hold that party's keys."""
    if name == "ckks":
        from protocols.ckks import new_backend  # only those who use it wait for TenSEAL to load

        return new_backend()
    return {"masked": MASKED, "plain": PLAIN}[name]


def for_groups(name: str) -> str:
    """A CKKS opener could subtract itself from a group of two, so groups are masked instead."""
    return "masked" if name == "ckks" else name
