"""Accuracy of the sum-only methods against the papers' forms and the baselines."""
