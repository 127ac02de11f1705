"""How well a model does: on rows at hand, or from the tallies that the sites sum."""

from secure_fed.learning.scores.of_rows import score_rows
from secure_fed.learning.scores.of_tallies import score_tallies, tally

__all__ = ["score_rows", "score_tallies", "tally"]
