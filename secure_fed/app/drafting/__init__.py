"""`secure-fed init`: look at the data files, and draft a study for them."""
