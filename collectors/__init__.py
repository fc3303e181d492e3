"""Reads one node's raw counters. Rates and findings are left to the viewer."""
