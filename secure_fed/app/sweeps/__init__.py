"""`secure-fed sweep`: accuracy against the privacy budget."""
