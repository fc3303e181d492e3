"""Process histories and jobs from hand-made messages."""

import pytest

from nvtop_py.analysis.cluster import Cluster
from nvtop_py.analysis.processes.history import MOST_DEPARTED
from nvtop_py.analysis.processes.jobs import running_jobs
from nvtop_py.model.messages import Event, Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout, ProcessSample
from tests.support.process_watch import gpus_held_by


def arrange(cluster, *processes, node="a", gpus=None):
    cluster.take(node, Layout(gpus=gpus, processes=ProcessLayout(processes)), cluster.now_s)
    return cluster.nodes[node].processes


def add(cluster, second, cpu_ms, usage=None):
    cluster.take("a", Sample(second, second, processes=ProcessSample(cpu_ms, usage)), second)


def test_rates_peaks_and_means_follow_a_process_through_layouts_and_outlive_it():
    cluster = Cluster()
    arrange(cluster, ProcessInfo(7, 1))
    add(cluster, 0, (1000,), (2, 100, 100, 900, 900, 0, 50))
    arrange(cluster, ProcessInfo(5, 9), ProcessInfo(7, 1))
    add(cluster, 1, (0, 2500), (1, 1, 1, 1, 1, -1, -1, 8, 400, 700, 900, 900, 1000, 50))
    add(cluster, 4, (0, 7000), (1, 1, 1, 1, 1, -1, -1, 3, 200, 700, 900, 900, 7000, 50))
    history = arrange(cluster, ProcessInfo(5, 9))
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
    cluster = Cluster()
    arrange(cluster, ProcessInfo(7, 1))
    add(cluster, 0, (100,), (1, 9, 9, 9, 9, 9, 9))
    history = arrange(cluster, ProcessInfo(7, 2))
    add(cluster, 1, (900,))
    assert (history.usage(7).cpu_pct, history.usage(7).peak_resident_bytes) == (None, None)


def test_a_stream_of_short_processes_takes_bounded_memory():
    cluster = Cluster()
    for pid in range(MOST_DEPARTED + 50):
        history = arrange(cluster, ProcessInfo(pid, 1))
    assert len(history.everyone()) == MOST_DEPARTED + 1


@pytest.mark.parametrize("sample", [((1, 2), None), ((1,), (1, 2, 3))])
def test_a_sample_that_does_not_fit_marks_the_node(sample):
    cluster = Cluster()
    arrange(cluster, ProcessInfo(7, 1))
    add(cluster, 0, *sample)
    assert cluster.nodes["a"].state == "stale"


def test_a_job_spans_nodes_in_rank_order_and_strangers_stay_apart():
    def rank(pid, number):
        return ProcessInfo(pid, command=("python", "train.py"), job="j", job_certain=True, rank=number)

    cluster = Cluster()
    arrange(cluster, rank(10, 2), ProcessInfo(11), ProcessInfo(12, job="box"), gpus=gpus_held_by(11, 10))
    arrange(cluster, rank(10, 1), rank(13, 0), ProcessInfo(11), ProcessInfo(12, job="box"), node="b")
    job, box, *strangers = running_jobs(cluster)
    assert [(m.host, m.process.rank, m.gpus) for m in job.members] == [
        ("b", 0, ()),
        ("b", 1, ()),
        ("a", 2, (1,)),
    ]
    assert (job.program, job.certain, box.certain, len(strangers)) == ("train.py", True, False, 2)
    assert running_jobs(cluster) is running_jobs(cluster)
    cluster.take("b", Event("ended", 0), 0)
    assert [len(job.members) for job in running_jobs(cluster)] == [1, 1, 1]
