"""Differential privacy: what a site releases, what that costs, and how it is noised."""
