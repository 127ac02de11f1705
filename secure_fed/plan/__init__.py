"""The plan that a study compiles to, and what it is declared with. Nothing here loads torch."""
