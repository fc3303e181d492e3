"""Collects the ranks of MPI jobs, from the MPI probe or by sampling. Start at `source.py`."""
