"""Secure aggregation for Flower's Message API: a client app, and a wrapper for the strategy.

It needs no torch, so `secure-fed-light[flower]` is enough. The manual has a guide to it.
"""

from secure_fed.flower.mod import SecureClientApp, secure_aggregation_mod
from secure_fed.flower.strategy import SecureAggregation

__all__ = ["SecureAggregation", "SecureClientApp", "secure_aggregation_mod"]
