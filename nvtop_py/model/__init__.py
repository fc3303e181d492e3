"""The messages between collector and viewer. docs/format.md describes them."""

# Stands for "not measured" in arrays of integer counters. Arrays of gauges use None.
UNKNOWN = -1
