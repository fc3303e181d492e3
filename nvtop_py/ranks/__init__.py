"""How the time of a job's ranks divides, and who is late or stuck."""
