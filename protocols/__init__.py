"""Secure sums and what they stand on. Internal; imports no torch and knows no learning."""
