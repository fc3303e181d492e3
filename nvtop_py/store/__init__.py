"""The history of every node, as arrays. `store.py` fills it; everything else gets frozen views of it."""
