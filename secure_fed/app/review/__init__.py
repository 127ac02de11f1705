"""For a reviewer: what will leave (`plan`), what did (`audit`), and what it tells (`attack`)."""
