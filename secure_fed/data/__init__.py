"""Readers that turn a file on one party's disk into the tensors that the study describes."""
