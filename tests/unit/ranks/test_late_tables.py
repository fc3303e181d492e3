"""A viewer that joins a collector's stream midway, as through `serve`, gets its tables when they are due."""

import pytest

from nvtop_py.analysis.cluster import Cluster
from nvtop_py.findings.rules import judge
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.ranks import NO_GROUP, NO_PEER, RankInfo, RankLayout, RankSample

ALLREDUCE, RECV = range(2)


def join(cluster, node, rank):
    infos = (RankInfo("job", rank, 2, 100, source="probe"),)
    cluster.take(node, Layout(ranks=RankLayout(infos, ("Allreduce", "Recv"))), 0)


def tell(cluster, node, second, made, tables, call=(-1, 0, NO_PEER)):
    functions = (0, ALLREDUCE, made, 1000 * made, 0) if tables else None
    sample = RankSample("r", (second * 10**6, 0, 0), (*call, NO_GROUP, 0, made), functions=functions)
    cluster.take(node, Sample(second, second, ranks=sample), second)
    assert cluster.nodes[node].problem is None


@pytest.mark.parametrize("tables_at", [(), (500,), (501,), (500, 501)], ids=str)
@pytest.mark.parametrize(("others_call", "found"), [(False, ["rank-stalled"]), (True, [])])
def test_a_short_look_tells_a_deadlock_from_listening_threads(tables_at, others_call, found):
    cluster = Cluster()
    for rank, node in enumerate("ab"):
        join(cluster, node, rank)
        for second in (500, 501):
            call = (RECV, (second - 400) * 10**6, 1 - rank)
            tell(cluster, node, second, 10 * second if others_call else 4000, second in tables_at, call)
    assert [finding.id for finding in judge(cluster)] == found


def test_the_recent_calls_leave_out_a_node_whose_only_table_covers_its_whole_run():
    cluster = Cluster()
    for rank, (node, seconds) in enumerate({"a": (500, 505), "b": (503,)}.items()):
        join(cluster, node, rank)
        for second in seconds:
            tell(cluster, node, second, 10 * second, tables=True)
    (row,) = cluster.ranks.job("job").tables.functions(recent=True)
    assert (row.calls, row.mean_s) == (50, pytest.approx(0.05))


def test_the_first_table_of_a_job_that_has_just_begun_is_recent():
    cluster = Cluster()
    join(cluster, "a", 0)
    tell(cluster, "a", 3, 30, tables=True)
    assert [row.calls for row in cluster.ranks.job("job").tables.functions(recent=True)] == [30]
