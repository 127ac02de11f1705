"""The study: what all parties agree to before a run."""
