"""Secure aggregation and what it stands on. Internal; it imports no torch."""
