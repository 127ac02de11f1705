"""The coordinator: rounds, aggregation, updates on the target, and checkpoints."""
