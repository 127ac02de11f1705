"""The plan that a study compiles to, and the declarations behind it. Nothing here loads torch."""
