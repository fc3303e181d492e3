"""Reads the CUDA probe's files. Start at `source.py`."""
