"""Verify the signed logs of a run, and establish what left each site."""
