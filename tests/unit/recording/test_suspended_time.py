"""The time in which a job was suspended is no MPI time in its report."""

import pytest

from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout, ProcessSample
from nvtop_py.model.ranks import NO_CALL, RankInfo, RankLayout, RankSample
from nvtop_py.model.stacks import WHOLE_NODE, StackLayout, Suspension
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.summary import summarise
from nvtop_py.transport.stream import Arrival

PIDS = (100, 101)
STOPPED_S, RESUMED_S, END_S = 20, 120, 140


def stream(suspensions, collector_stops=False, spins=False):
    """Two ranks spend 6 % in Allreduce and 4 % in Recv, and stand in Recv for 100 s."""
    ranks = tuple(RankInfo("job", rank, 2, pid, 0, "app", "probe") for rank, pid in enumerate(PIDS))
    processes = tuple(ProcessInfo(pid, 0, job="job", rank=rank) for rank, pid in enumerate(PIDS))
    layout = Layout(ranks=RankLayout(ranks, ("Allreduce", "Recv")), processes=ProcessLayout(processes))
    yield Arrival("a", layout, 0)
    for second in range(END_S + 1):
        if second in suspensions:
            yield Arrival("a", Layout(stacks=StackLayout(suspensions=suspensions[second])), second)
        if collector_stops and STOPPED_S < second < RESUMED_S:
            continue
        stood_us = min(max(second - STOPPED_S, 0), RESUMED_S - STOPPED_S) * 10**6
        ran_us = second * 10**6 - stood_us
        functions_us = ran_us * 6 // 100, ran_us * 4 // 100 + stood_us
        rows = [(rank, number, 9, us, 0) for rank in (0, 1) for number, us in enumerate(functions_us)]
        sample = RankSample(
            "rr",
            (second * 10**6, sum(functions_us), ran_us // 100 + stood_us) * 2,
            (NO_CALL, 0, -1, -1, 0, 0) * 2,
            functions=sum(rows, ()) if second % 5 == 0 else None,
        )
        cpu = ProcessSample((1000 * second if spins else ran_us // 1000,) * 2)
        yield Arrival("a", Sample(second, 1e9 + second, ranks=sample, processes=cpu), second)


def report(arrivals):
    log = RunLog()
    list(log.play(arrivals))
    assert log.session.troubles == []
    return summarise(log)


STOPPED = {
    STOPPED_S + 1: tuple(Suspension(pid, "signal", STOPPED_S) for pid in PIDS),
    RESUMED_S: tuple(Suspension(pid, "signal", STOPPED_S, RESUMED_S) for pid in PIDS),
}
WITH_THE_COLLECTOR = {RESUMED_S: (Suspension(WHOLE_NODE, "machine", STOPPED_S, RESUMED_S),)}


@pytest.mark.parametrize("suspensions", [STOPPED, WITH_THE_COLLECTOR], ids=["alone", "with the collector"])
def test_totals_and_functions_leave_out_a_suspension(suspensions):
    summary = report(stream(suspensions, collector_stops=suspensions is WITH_THE_COLLECTOR))
    (job,) = summary.jobs
    assert (job.elapsed_s, job.mpi_s, job.imbalance_s) == pytest.approx((140, 4, 0.4))
    assert {row.name: row.mean_s for row in job.functions} == pytest.approx({"Allreduce": 2.4, "Recv": 1.6})
    assert any("suspended for up to" in warning for warning in summary.warnings)
    assert [finding.id for finding in summary.findings if finding.severity != "info"] == []


def test_ranks_that_went_on_waiting_while_the_collector_stood_still_keep_that_time():
    (job,) = report(stream(WITH_THE_COLLECTOR, collector_stops=True, spins=True)).jobs
    assert (job.mpi_s, job.notes) == (pytest.approx(104), [])
