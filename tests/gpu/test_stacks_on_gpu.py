"""PyTorch on a real GPU, started without `nvtop-py run`."""

import pytest

from tests.support.planted_causes import line_of, planted, slow_loader, watch

pytestmark = pytest.mark.gpu


def first(finding_id, pids, seconds, **settings):
    """The first such finding with a place, and the ids of all that hold with it."""
    for elapsed_s, session, findings in watch(pids, seconds, **settings):
        for finding in findings:
            if finding.id == finding_id and finding.where:
                print(f"after {elapsed_s:.1f} s: {finding}")
                return finding, {finding.id for finding in findings}
        node = session.snapshot.ordered[0]
    pytest.fail(f"{findings}\n{node.gpus.mean('busy_pct')}\n{node.processes.layout}\n{node.stacks.latest}")


def test_a_gpu_behind_a_slow_data_loader_is_starved():
    with slow_loader("cuda") as pid:
        finding, _ = first("gpu-starved", [pid], 16)
    assert (finding.severity, finding.cause, finding.where.function) == (
        "warning",
        "data-loader",
        "decode_image",
    )


def test_a_hung_nccl_job_is_stalled_by_the_rank_that_differs(tmp_path):
    with planted("nccl", "stuck", tmp_path) as pids:
        finding, ids = first("rank-stalled", pids, 28, stall_s=5)
    assert (finding.severity, finding.ranks, ids) == ("warning", (1,), {"rank-stalled"})
    assert finding.where.line == line_of("planted_causes.py", "open(path")
