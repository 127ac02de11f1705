"""Secure aggregation for Flower's Message API: a client mod, and a wrapper for the strategy.

docs/flower.md is the manual. Flower's pins conflict with the full package's, so install
`secure-fed-light` beside it.
"""

from secure_fed.flower.mod import secure_aggregation_mod
from secure_fed.flower.strategy import SecureAggregation

__all__ = ["SecureAggregation", "secure_aggregation_mod"]
