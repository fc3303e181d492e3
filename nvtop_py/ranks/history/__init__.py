"""The history of each job's ranks, across its nodes."""
