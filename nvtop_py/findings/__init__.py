"""Rules: each is a function from a snapshot to findings, and one row of its module's `RULES`."""
