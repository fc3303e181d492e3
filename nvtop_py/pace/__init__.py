"""How fast each job goes against its own past, what changed when it slowed, and whether it leaks."""
