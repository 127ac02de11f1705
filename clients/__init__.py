"""A site: its half of each method, its ledger, and the gate through which all must leave."""
