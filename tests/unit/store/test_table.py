import numpy as np
import pytest

from nvtop_py.core.table import HISTORY_TICKS, SPARE_TICKS, Table


def add_ticks(table, node, ticks):
    """Each cell holds its tick's number."""
    for tick in ticks:
        rows = np.full((1, table.columns, 1), tick)
        table.append(np.array([node]), np.array([float(tick)]), np.ones(1), rows)


def history(view, node):
    return view.of(node, 1).last(HISTORY_TICKS)[:, 0, 0].tolist()


@pytest.mark.parametrize(("nodes", "ticks"), [(1, HISTORY_TICKS), (16, 64), (512, 12)])
def test_a_growing_cluster_keeps_the_newest_ticks_that_its_memory_allows(nodes, ticks):
    table = Table(values=1, max_mib=1, min_ticks=12)
    table.reserve(1, 256)
    add_ticks(table, 0, range(1, 301))
    table.reserve(nodes)
    add_ticks(table, 0, [301])
    assert history(table.freeze(nodes), 0) == list(range(302 - ticks, 302))


def test_a_view_of_a_full_ring_loses_only_its_oldest_ticks_and_never_shows_later_ones():
    table = Table(values=1, max_mib=0, min_ticks=12)
    table.reserve(1, 1)
    add_ticks(table, 0, range(1, 101))
    view = table.freeze(1)
    add_ticks(table, 0, range(101, 101 + SPARE_TICKS))
    assert history(view, 0) == list(range(89, 101))
    add_ticks(table, 0, range(101 + SPARE_TICKS, 103 + SPARE_TICKS))
    assert history(view, 0) == list(range(91, 101))


def test_a_view_shows_what_was_written_since_the_last_and_earlier_views_do_not():
    table = Table(values=1, max_mib=1, min_ticks=12, level=0)
    table.reserve(3, 1)
    views = [table.freeze(2), table.freeze(2)]
    table["level"][1:] = 7
    views += [table.freeze(2), table.freeze(3)]
    table.reorder(1, np.array([-1]))
    views.append(table.freeze(3))
    assert [view["level"][:, 0].tolist() for view in views] == [[0, 0], [0, 0], [0, 7], [0, 7, 7], [0, 0, 7]]
