"""Where a party stands, read from its folder: as text, as JSON, and for Prometheus."""
