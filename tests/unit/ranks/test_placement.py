"""Ranks that crowd onto one GPU or core."""

import pytest

from nvtop_py.model.gpus import GpuInfo, GpuLayout, GpuUser
from nvtop_py.model.host import HostLayout
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival


def summaries(held=(), cores=(), gpus=4, seconds=12, jobs=None, mig=False, **fields):
    """`held` has each rank's GPUs as a string of digits, and `cores` its cores, of 16."""
    ranks = range(len(held or cores))
    processes = [
        ProcessInfo(
            100 + rank, command=("app",), started_wall_s=0, job=jobs[rank] if jobs else "job",
            job_certain=True, rank=rank, cores=tuple(cores[rank]) if cores else (), **fields,
        )
        for rank in ranks
    ]  # fmt: skip
    infos = [
        GpuInfo(
            n,
            f"GPU-{n}",
            "GPU",
            mig=mig,
            users=tuple(GpuUser(100 + r) for r, own in enumerate(held) if str(n) in own),
        )
        for n in range(gpus)
    ]
    session = Session()
    session.ingest(
        [
            Arrival(
                "node",
                Layout(GpuLayout(tuple(infos)), ProcessLayout(tuple(processes)), host=HostLayout(16)),
                0,
            )
        ]
    )
    for now_s in range(seconds + 1):
        session.ingest([Arrival("node", Sample(now_s, now_s), now_s)])
    return [
        f"{finding.id}: {finding.summary}" for finding in session.findings if finding.id.startswith("ranks-")
    ]


def test_ranks_on_one_gpu_beside_free_ones_get_a_warning():
    assert summaries(list("0000")) == [
        "ranks-share-gpu: 4 ranks of app share GPU 0, while GPUs 1-3 are free."
    ]


def test_ranks_spread_unevenly_get_a_warning():
    assert summaries(list("0111"), gpus=2) == [
        "ranks-share-gpu: 3 ranks of app share GPU 1, while another has 1."
    ]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param({"held": list("00112233")}, id="evenly"),
        pytest.param({"held": list("0011")}, id="evenly on some"),
        pytest.param({"held": list("001"), "gpus": 2}, id="as evenly as can be"),
        pytest.param({"held": list("0000"), "gpus": 1}, id="the only GPU"),
        pytest.param({"held": list("0000"), "gpus_allowed": 1}, id="the only GPU of the allocation"),
        pytest.param({"held": list("0000"), "mps": True}, id="under MPS"),
        pytest.param({"held": list("0000"), "mig": True}, id="MIG instances"),
        pytest.param({"held": ["0", "01", "02", "03"]}, id="a spare context on GPU 0"),
        pytest.param({"held": list("00"), "jobs": "ab"}, id="different jobs"),
        pytest.param({"held": list("0000"), "seconds": 3}, id="still starting"),
        pytest.param({"cores": [range(16)] * 40}, id="unbound"),
        pytest.param({"cores": [range(4)] * 8}, id="unbound in a container"),
        pytest.param({"cores": [[0], [1], [2], [3]]}, id="a core each"),
        pytest.param({"cores": [range(8)] * 4 + [range(8, 16)] * 4}, id="bound to sockets"),
        pytest.param({"cores": [[0], [0]], "seconds": 2}, id="not yet bound"),
    ],
)
def test_sharing_that_is_meant_gets_no_warning(case):
    assert summaries(**case) == []


def test_ranks_bound_to_fewer_cores_than_there_are_of_them_get_a_warning():
    assert summaries(cores=[[0], [1], [0, 1], [5]]) == [
        "ranks-share-core: 3 ranks of app are bound to cores 0-1."
    ]


def test_two_jobs_that_both_bind_from_core_0_get_a_warning():
    assert summaries(cores=[[0], [1]] * 2, jobs="aabb") == [
        "ranks-share-core: 2 ranks of 2 jobs are bound to core 0."
    ]
