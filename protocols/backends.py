"""The back ends, by the name that a study uses."""

from protocols.masked import MASKED
from protocols.plain import PLAIN

BACKENDS = {backend.name: backend for backend in (MASKED, PLAIN)}
