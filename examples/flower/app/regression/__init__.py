"""Linear regression over clients of unequal size."""
