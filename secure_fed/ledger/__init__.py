"""The signed, hash-chained log in which each party records its messages."""
