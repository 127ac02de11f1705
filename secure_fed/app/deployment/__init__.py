"""The commands with which organisations run a study between them."""
