"""Each launcher gives one job with the right members."""

import pytest

from tests.support.launched_jobs import UNNUMBERED, WAYS, launched, one_job
from tests.support.live_findings import live_findings


@pytest.mark.parametrize("way", WAYS)
def test_a_job_is_found_and_so_is_its_hang(way, tmp_path):
    with launched(way, tmp_path, NCCL_P2P_DISABLE="1") as pids, live_findings() as live:
        job = one_job(live, pids, way)
        process = live.session.snapshot.ordered[0].processes.by_pid[pids[1]]
        assert process.tuning["NCCL_P2P_DISABLE"] == "1"
        assert bool(process.settings_from) == (way in ("vllm", "sglang", "renamed"))
        (tmp_path / "hang").touch()
        finding = live.stall(job.program)
        assert one_job(live, pids, way).id == job.id
    who = f"pid {pids[1]}" if way in UNNUMBERED else "rank 1"
    assert f"waiting for {who}: it is blocked on a pipe, in fetch_shard (steps.py:" in finding.summary
    assert (finding.severity, finding.ranks) == ("warning", () if way in UNNUMBERED else (1,))
