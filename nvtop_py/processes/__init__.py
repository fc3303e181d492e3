"""A node's processes and what they use."""
