"""GPUs and their links; `source.py` is the way in."""
