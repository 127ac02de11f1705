"""Read a party's status from its folder, and show it as text, as JSON or to Prometheus."""
