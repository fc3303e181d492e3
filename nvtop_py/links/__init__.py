"""NVLink: its counters, its wiring and the rules about it."""
