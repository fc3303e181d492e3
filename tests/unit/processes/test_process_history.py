"""Process histories and jobs from hand-made messages."""

import pytest

from nvtop_py.model.messages import Event, Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout, ProcessSample
from nvtop_py.processes.history import MAX_ENDED
from nvtop_py.processes.jobs import running_jobs
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from tests.support.process_watch import gpus_held_by


def arrange(session, *processes, node="a", gpus=None):
    session.ingest([Arrival(node, Layout(gpus=gpus, processes=ProcessLayout(processes)), session.now_s)])
    return session.snapshot.nodes[node].processes


def add(session, second, cpu_ms, usage=None):
    session.ingest([Arrival("a", Sample(second, second, processes=ProcessSample(cpu_ms, usage)), second)])


def test_rates_peaks_and_means_follow_a_process_through_layouts_and_outlive_it():
    session = Session()
    arrange(session, ProcessInfo(7, 1))
    add(session, 0, (1000,), (2, 100, 100, 900, 900, 0, 50))
    arrange(session, ProcessInfo(5, 9), ProcessInfo(7, 1))
    add(session, 1, (0, 2500), (1, 1, 1, 1, 1, -1, -1, 8, 400, 700, 900, 900, 1000, 50))
    add(session, 4, (0, 7000), (1, 1, 1, 1, 1, -1, -1, 3, 200, 700, 900, 900, 7000, 50))
    history = arrange(session, ProcessInfo(5, 9))
    ended, idle = history.everyone()
    assert (ended.running, ended.cpu_pct, ended.cpu_s, ended.first_seen_s, ended.last_seen_s) == (
        False,
        150,
        7,
        0,
        4,
    )
    assert (ended.threads, ended.most_threads, ended.peak_resident_bytes) == (3, 8, 700)
    assert (ended.read_bytes, ended.read_bytes_per_s, ended.written_bytes_per_s) == (7000, 2000, 0)
    assert (idle.cpu_pct, idle.read_bytes, idle.read_bytes_per_s) == (0, None, None)


def test_a_reused_pid_starts_from_nothing():
    session = Session()
    arrange(session, ProcessInfo(7, 1))
    add(session, 0, (100,), (1, 9, 9, 9, 9, 9, 9))
    history = arrange(session, ProcessInfo(7, 2))
    add(session, 1, (900,))
    assert (history.usage(7).cpu_pct, history.usage(7).peak_resident_bytes) == (None, None)


def test_a_stream_of_short_processes_takes_bounded_memory():
    session = Session()
    for pid in range(MAX_ENDED + 50):
        history = arrange(session, ProcessInfo(pid, 1))
    assert len(history.everyone()) == MAX_ENDED + 1


@pytest.mark.parametrize("sample", [((1, 2), None), ((1,), (1, 2, 3))])
def test_a_sample_that_does_not_fit_marks_the_node(sample):
    session = Session()
    arrange(session, ProcessInfo(7, 1))
    add(session, 0, (1,))
    add(session, 1, *sample)
    assert session.snapshot.nodes["a"].state == "stale"


def test_a_job_spans_nodes_in_rank_order_and_strangers_stay_apart():
    def rank(pid, number):
        return ProcessInfo(pid, command=("python", "train.py"), job="j", job_certain=True, rank=number)

    session = Session()
    arrange(session, rank(10, 2), ProcessInfo(11), ProcessInfo(12, job="box"), gpus=gpus_held_by(11, 10))
    arrange(session, rank(10, 1), rank(13, 0), ProcessInfo(11), ProcessInfo(12, job="box"), node="b")
    job, box, *strangers = running_jobs(session.snapshot)
    assert [(m.host, m.process.rank, m.gpus) for m in job.members] == [
        ("b", 0, ()),
        ("b", 1, ()),
        ("a", 2, (1,)),
    ]
    assert (job.program, job.certain, box.certain, len(strangers)) == ("train.py", True, False, 2)
    assert running_jobs(session.snapshot) is running_jobs(session.snapshot)
    session.ingest([Arrival("b", Event("ended", 0), 0)])
    assert [len(job.members) for job in running_jobs(session.snapshot)] == [1, 1, 1]
