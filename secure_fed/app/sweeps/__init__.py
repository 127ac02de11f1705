"""`secure-fed sweep` measures accuracy against the privacy budget."""
