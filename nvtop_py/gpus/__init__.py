"""A GPU's gauges and faults."""
