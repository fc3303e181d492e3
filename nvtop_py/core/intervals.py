"""How often nodes are sampled, and how often a sample has the tables."""

import math

# A viewer takes about so many samples a second on half of a core.
SAMPLES_PER_S = 1024
LONGEST_DEFAULT_S = 4
TABLES_EVERY_S = 5.0
# Tables are most of a sample's cost, so a longer interval would save little if every sample had them.
_SAMPLES_PER_TABLE = 3


def interval_for(nodes: int) -> float:
    """Returns the interval for so many nodes, unless the user has chosen one."""
    return float(min(max(math.ceil(nodes / SAMPLES_PER_S), 1), LONGEST_DEFAULT_S))


def is_lengthened(interval_s: float, nodes: int) -> bool:
    """Tells whether this is the longer interval that so many nodes get by default."""
    return interval_s == interval_for(nodes) > 1


def tables_every_s(interval_s: float) -> float:
    spread_s = _SAMPLES_PER_TABLE * min(interval_s, LONGEST_DEFAULT_S)
    return max(TABLES_EVERY_S, spread_s, interval_s)
