"""Secure aggregation for Flower's Message API: a client app, and a wrapper for the strategy.

docs/flower.md is the manual. Flower's pins conflict with the full package's, so install
`secure-fed-light` beside it.
"""

from secure_fed.flower.mod import SecureClientApp, secure_aggregation_mod
from secure_fed.flower.strategy import SecureAggregation

__all__ = ["SecureAggregation", "SecureClientApp", "secure_aggregation_mod"]
