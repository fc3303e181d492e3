"""What a viewer that has fallen behind can pass over without any total suffering."""

from msgspec import structs

from nvtop_py.model.messages import Sample
from nvtop_py.model.ranks import RankSample
from nvtop_py.transport.stream import Arrival
from nvtop_py.transport.thinning import has_tables, with_all_waiting

# Far more than a viewer that keeps up gets at once. Taking them all would make the next batch larger still.
BEHIND_MESSAGES = 300


def without_backlog(arrivals: list[Arrival]) -> list[Arrival]:
    """Keeps a node's newest sample, its newest with tables, and those on both sides of any other message."""
    if len(arrivals) <= BEHIND_MESSAGES:
        return arrivals
    passed_over: set[int] = set()
    plain: dict[str, int] = {}  # by node, the index of a sample that any later one makes needless
    tables: dict[str, int] = {}  # and of one that only later tables do
    interrupted: set[str] = set()
    for index, (node, message, _) in enumerate(arrivals):
        if not isinstance(message, Sample):
            plain.pop(node, None)
            tables.pop(node, None)
            interrupted.add(node)
        elif node in interrupted:
            interrupted.remove(node)
        elif has_tables(message):
            passed_over.update((plain.pop(node, -1), tables.get(node, -1)))
            tables[node] = index
        else:
            passed_over.add(plain.get(node, -1))
            plain[node] = index
    return _without(arrivals, passed_over)


def _without(arrivals: list[Arrival], passed_over: set[int]) -> list[Arrival]:
    """Counters are cumulative. Waiting across nodes is not, so it moves into the next sample that stays."""
    kept = []
    carried: dict[str, list[RankSample]] = {}
    for index, arrival in enumerate(arrivals):
        node, message, _ = arrival
        if isinstance(message, Sample) and message.ranks:
            if index in passed_over:
                carried.setdefault(node, []).append(message.ranks)
            elif node in carried:
                ranks = with_all_waiting([*carried.pop(node), message.ranks])
                arrival = arrival._replace(message=structs.replace(message, ranks=ranks))
        else:
            carried.pop(node, None)  # a new layout may number the teams differently
        if index not in passed_over:
            kept.append(arrival)
    return kept
