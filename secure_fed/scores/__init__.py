"""The statistics from which the tasks build their scores, each with a 95% interval."""

# Round probabilities, about evenly spaced in log odds.
ROUND_RISKS = (
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35),
    *(0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998, 0.999),
)
