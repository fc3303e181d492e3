"""The CUDA probe's table of graphs, called directly."""

import ctypes
import struct
import subprocess

import pytest

from tests.support.paths import ROOT

SOURCE = ROOT / "collectors/probes/cuda/cuda_graphs.c"
UNKNOWN = 2**64 - 1


@pytest.fixture
def table(tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", SOURCE, "-o", tmp_path / "graphs.so"], check=True)
    library = ctypes.CDLL(tmp_path / "graphs.so")
    library.take_graph_period_ns.restype = ctypes.c_uint64
    library.pause_would_overwrite.restype = ctypes.c_bool
    return library


def record(graph, launch=0, node=0, start_ns=0):
    """At the offsets of CUpti_ActivityKernel5."""
    return struct.pack("=16xQ68xIq52xI", start_ns, launch, node, graph)


def test_the_period_is_the_longest_of_any_graph_and_unknown_until_each_has_run_twice(table):
    for launch in range(2):
        for graph in range(1, 501):
            table.graphs_note_finished(record(graph, launch, start_ns=launch * graph * 1000))
    assert table.take_graph_period_ns() == 500_000
    for graph, launch in ((1, 2), (1, 3), (2, 4), (2, 4)):
        table.graphs_note_finished(record(graph, launch, start_ns=launch * 1000))
    assert table.take_graph_period_ns() == UNKNOWN


@pytest.mark.parametrize(
    ("graphs", "safe_at_last"), [(500, True), (20_000, False)], ids=["few", "too many to hold"]
)
def test_a_pause_is_safe_only_once_every_graph_is_known_to_have_been_launched_again(
    table, graphs, safe_at_last
):
    for graph in range(1, graphs + 1):
        table.graphs_note_unfinished(record(graph, node=7), 5)
    for graph in range(1, graphs + 1):
        assert table.pause_would_overwrite()
        table.graphs_note_unfinished(record(graph, node=7), 0)
    assert table.pause_would_overwrite() != safe_at_last
    table.graphs_begin_round()
    assert not table.pause_would_overwrite()
