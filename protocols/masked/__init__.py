"""The `masked` back end: pairwise masks that cancel in the total, in three forms of a sum."""
