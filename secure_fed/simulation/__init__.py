"""All parties of a study on one machine, over the in-memory transport."""
