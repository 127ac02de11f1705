"""The keys of a study, with their types and ranges."""
