"""The `ckks` back end: sites encrypt under a shared key, and two of them decrypt the total."""
