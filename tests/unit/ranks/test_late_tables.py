"""A viewer that joins a collector's stream midway, as through `serve`, gets its tables when they are due."""

import pytest

from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.ranks import NO_GROUP, NO_PEER, RankInfo, RankLayout, RankSample
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival

ALLREDUCE, RECV = range(2)


def join(session, node, rank):
    infos = (RankInfo("job", rank, 2, 100, source="probe"),)
    session.ingest([Arrival(node, Layout(ranks=RankLayout(infos, ("Allreduce", "Recv"))), 0)])


def tell(session, node, second, made, tables, call=(-1, 0, NO_PEER)):
    functions = (0, ALLREDUCE, made, 1000 * made, 0) if tables else None
    sample = RankSample("r", (second * 10**6, 0, 0), (*call, NO_GROUP, 0, made), functions=functions)
    session.ingest([Arrival(node, Sample(second, second, ranks=sample), second)])
    assert session.snapshot.nodes[node].problem is None


@pytest.mark.parametrize("tables_at", [(), (500,), (501,), (500, 501)], ids=str)
@pytest.mark.parametrize(("others_call", "found"), [(False, ["rank-stalled"]), (True, [])])
def test_a_short_look_tells_a_deadlock_from_listening_threads(tables_at, others_call, found):
    session = Session()
    for rank, node in enumerate("ab"):
        join(session, node, rank)
        for second in (500, 501):
            call = (RECV, (second - 400) * 10**6, 1 - rank)
            tell(session, node, second, 10 * second if others_call else 4000, second in tables_at, call)
    assert [finding.id for finding in session.findings] == found


def test_the_recent_calls_leave_out_a_node_whose_only_table_covers_its_whole_run():
    session = Session()
    for rank, (node, seconds) in enumerate({"a": (500, 505), "b": (503,)}.items()):
        join(session, node, rank)
        for second in seconds:
            tell(session, node, second, 10 * second, tables=True)
    (row,) = session.snapshot.ranks.job("job").tables.functions("recently")
    assert (row.calls, row.mean_s) == (50, pytest.approx(0.05))


def test_the_first_table_of_a_job_that_has_just_begun_is_recent():
    session = Session()
    join(session, "a", 0)
    tell(session, "a", 3, 30, tables=True)
    assert [row.calls for row in session.snapshot.ranks.job("job").tables.functions("recently")] == [30]
