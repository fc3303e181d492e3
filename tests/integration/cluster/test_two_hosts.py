"""Two hosts made of namespaces, each with its own sshd, processes, /dev/shm and clock."""

import json

import pytest

from nvtop_py.ranks.rows import job_rows
from nvtop_py.transport import live
from tests.support.commands import NVTOP_PY, status_json
from tests.support.namespace_lab import ADDRESSES, LATE_LAST_RANK, MPIEXEC, SHARED, Lab
from tests.support.processes import eventually
from tests.support.serving import make_secrets
from tests.support.stream_watch import StreamWatch

ACROSS = [MPIEXEC, "-launcher-exec", f"{SHARED}/inside/ssh", "-hosts", "node1,node2", "-n", "2"]


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def lab(module_lab, monkeypatch):
    module_lab.reach_from_this_process(monkeypatch)
    return module_lab


def test_run_watches_the_launchers_hosts_unasked_and_its_report_spans_them(lab):
    recording = f"{SHARED}/run.jsonl.zst"
    done = lab.run("login", *NVTOP_PY, "run", "--record", recording, "--", *ACROSS, *LATE_LAST_RANK, "8")
    assert (done.returncode, done.stdout) == (0, "rounds 40\n"), done.stderr
    (job,) = json.loads(lab.run("login", *NVTOP_PY, "report", recording, "--json").stdout)["jobs"]
    assert [(rank["rank"], rank["host"]) for rank in job["ranks"]] == [(0, "node1"), (1, "node2")]
    assert job["straggler"] == 1
    assert {function["name"]: function["calls"] for function in job["functions"]}["Allreduce"] == 80
    # One of two ranks waits 160 ms in each of 40 rounds.
    assert job["imbalance_s"] == pytest.approx(40 * 0.16 / 2, rel=0.2)
    assert eventually(lambda: not lab.processes("node1", "collect") + lab.processes("node2", "collect"))


def test_a_hang_spans_hosts_and_a_collector_that_is_stopped_is_no_hang(lab):
    lab.start("login", *ACROSS, *NVTOP_PY, "wrap", "--", *LATE_LAST_RANK, "200")

    def stalls():
        return [finding.summary for finding in watching.session.findings if finding.id == "rank-stalled"]

    def stragglers():
        return [row.straggler for row in job_rows(watching.session.snapshot)]

    try:
        with StreamWatch("-H", "node[1-2]", simulate=None) as watching:
            watching.until(lambda: stragglers() == [1])
            watching.session.stall_s = 2
            (collector,) = lab.processes("node2", "collect")
            collector.suspend()
            watching.until_samples("node1", more=35)
            assert (watching.nodes["node2"].state, stragglers(), stalls()) == ("stale", [None], [])
            collector.resume()
            watching.until(lambda: stragglers() == [1])
            lab.processes("node2", LATE_LAST_RANK[1])[0].suspend()
            watching.until(stalls)
            assert "Allreduce" in stalls()[0]
            assert "rank 1" in stalls()[0]
    finally:
        for rank in lab.processes("node1", LATE_LAST_RANK[1]) + lab.processes("node2", LATE_LAST_RANK[1]):
            rank.kill()


def test_a_host_that_is_cut_off_turns_stale_and_comes_back_while_the_other_goes_on(lab, monkeypatch):
    with StreamWatch("-H", "node[1-2]") as watching:
        watching.until_samples()
        lab.ip("login", "link set node2 down")
        try:
            watching.until(lambda: watching.nodes["node2"].state == "stale")
            watching.until_samples("node1")
            with monkeypatch.context() as patch:
                patch.setattr(live, "GIVE_UP_AFTER_S", 4)
                assert watching.problem_of("node2") == "stopped answering"
        finally:
            lab.ip("login", "link set node2 up")
        watching.until_samples("node2")
        assert not watching.events("node1", "lost")
    assert eventually(lambda: not lab.processes("node2", "collect"))


@pytest.mark.parametrize("flag", ["--listen", "--prometheus"])
@pytest.mark.parametrize(
    ("given", "lacking"), [(slice(0), "a token"), (slice(2), "TLS"), (slice(2, 6), "a token")]
)
def test_serving_beyond_loopback_needs_both_a_token_and_tls(lab, tmp_path, flag, given, lacking):
    done = lab.run("node1", *NVTOP_PY, "serve", flag, "0.0.0.0", *make_secrets(tmp_path)[given])
    assert done.returncode == 2
    assert f"needs {lacking}" in done.stderr


def test_a_viewer_on_another_host_connects_with_the_token_over_tls(lab, tmp_path):
    secrets = make_secrets(tmp_path, "DNS:node1")
    lab.start("node1", *NVTOP_PY, "serve", "--listen", ADDRESSES["node1"], *secrets)

    def states(*flags):
        status = status_json("--connect", "node[1-2]:7841", *secrets[:2], *flags, inside=lab.on("login"))
        return {node["host"]: node["state"] for node in status["nodes"]}

    assert eventually(
        lambda: states("--tls-ca", tmp_path / "cert") == {"node1": "live", "node2:7841": "unreachable"}
    )
    assert set(states().values()) == {"unreachable"}
