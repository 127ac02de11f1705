"""What the analyses share: exact sums, and regression by Newton's method.

A regression gives a `Likelihood` and its own section of the study, and gets the rest from here.
Without DP, `exact_site.py` and `exact_fit.py` are its two halves; under DP, the `noisy_` files are.
"""
