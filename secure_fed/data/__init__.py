"""Readers: from a file on one party's disk to the tensors that the study describes."""
