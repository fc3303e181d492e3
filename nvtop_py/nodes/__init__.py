"""Whole nodes: their CPUs, memory and network, and how they differ."""
