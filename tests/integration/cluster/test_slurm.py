"""A real Slurm on two hosts made of namespaces, in which every job has a private /dev/shm."""

import json
import shlex
import sys

import pytest

from nvtop_py.core.errors import UserError
from nvtop_py.model.messages import Event
from nvtop_py.ranks.rows import job_rows
from nvtop_py.transport.slurm import gpus_by_node
from tests.support.commands import NVTOP_PY, status_json
from tests.support.namespace_lab import LATE_LAST_RANK, MPIEXEC, NODES, SHARED, Lab
from tests.support.processes import eventually
from tests.support.stream_watch import StreamWatch, samples_after_a_request

# Stands in for `nvtop-py collect`, to send what no sample would: 100 messages of 50 kB, as fast as it can.
LONG_MESSAGES = """
import os, sys
from nvtop_py.collectors.collector import local_hello
from nvtop_py.cli.commands import collect
from nvtop_py.cli.main import main
from nvtop_py.model.messages import Event, Sample

def flood(collector, send, lifeline):
    send([local_hello(1)])
    for number in range(100):
        send([Event("fault", number, f"{os.environ['SLURMD_NODENAME']} 1: é{number:03} " * 3600)])
        send([Sample(number + 1, 1_800_000_000)])  # events without samples would be taken for a flood
    os.read(lifeline, 1)

collect.run_collector = flood
sys.exit(main())
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("slurm")) as lab:
        lab.start_slurm()
        yield lab


@pytest.fixture
def lab(slurm, monkeypatch):
    slurm.reach_from_this_process(monkeypatch)
    yield slurm
    slurm.run("login", "scancel", "--user=root")
    eventually(lambda: not slurm.run("login", "squeue", "--noheader").stdout)


def submit(lab, script, *flags):
    """A job that holds all the memory of both nodes."""
    shape = ["--nodes=2", "--mem=1000", f"--output={SHARED}/%j.out", *flags]
    return lab.run("login", "sbatch", "--parsable", *shape, "--wrap", script, check=True).stdout.strip()


def running(lab, script="sleep 300", *flags):
    job = submit(lab, f"touch {SHARED}/$SLURM_JOB_ID.began; {script}", *flags)
    eventually((lab.folder / f"{job}.began").exists)
    return job


def steps(lab):
    return lab.run("login", "squeue", "--steps", "--noheader", "--format=%j").stdout.split()


def test_a_request_is_answered_only_by_its_node_though_srun_gives_it_to_all(lab):
    with StreamWatch("--interval=3600", "--job", running(lab)) as watching:
        assert samples_after_a_request(watching, NODES[1]) == {NODES[0]: 2, NODES[1]: 3}


def test_50_kb_messages_from_two_tasks_at_once_arrive_whole(lab):
    (lab.folder / "long.py").write_text(LONG_MESSAGES)
    with StreamWatch(
        "--job", running(lab), "--remote-command", f"{sys.executable} {SHARED}/long.py"
    ) as watching:
        watching.until(
            lambda: sum(isinstance(arrival.message, Event) for arrival in watching.arrivals) >= 200
        )
    for node in NODES:
        texts = [arrival.message.text for arrival in watching.events(node, "fault")]
        assert texts == [f"{node} 1: é{number:03} " * 3600 for number in range(100)]
        assert len(texts[0]) > 50_000


def test_joining_a_job_shows_its_probed_ranks_though_its_dev_shm_is_private(lab):
    command = [MPIEXEC, "-n", "2", *NVTOP_PY, "wrap", "--", *LATE_LAST_RANK, "200"]
    with StreamWatch("--job", running(lab, shlex.join(command)), simulate=None) as watching:
        watching.until(lambda: [row.straggler for row in job_rows(watching.session.snapshot)] == [1])
        (job,) = job_rows(watching.session.snapshot)
        assert (job.source, job.hosts) == ("probe", ["node1", "node2"])
        assert lab.run("node2", "ls", "/dev/shm").stdout == ""


def test_a_job_keeps_all_it_has_and_its_nodes_end_with_it(lab):
    whole_job = "srun --ntasks=4 --gpus-per-task=1 --immediate=20 hostname"
    script = f"until [ -e {SHARED}/go ]; do sleep 0.1; done; {whole_job}"
    job = running(lab, script, "--ntasks=4", "--gpus-per-task=1")
    with StreamWatch("--job", job) as watching:
        watching.until_samples()
        (lab.folder / "go").touch()
        watching.until(lambda: all(node.state == "ended" for node in watching.nodes.values()))
        watching.session.ingest((), watching.session.now_s + 100)
        assert [node.cause for node in watching.nodes.values()] == [f"job {job} has ended"] * 2
        assert not any(watching.events(node, "lost") for node in NODES)
        assert "node-unreachable" not in [finding.id for finding in watching.session.findings]
    assert sorted((lab.folder / f"{job}.out").read_text().split()) == ["node1", "node1", "node2", "node2"]


@pytest.mark.parametrize(
    ("flags", "given"),
    [(["--ntasks=4", "--gpus-per-task=1"], ["0,1", "0,1"]), (["--gpus=3"], ["0,1", "0"]), ([], ["", ""])],
)
def test_each_collector_is_given_all_of_the_jobs_gpus_on_its_node(lab, flags, given):
    with StreamWatch("--job", running(lab, "sleep 300", *flags)) as watching:
        watching.until_samples()
        environments = [lab.processes(node, "collect")[0].environ() for node in NODES]
    assert [environment.get("SLURM_STEP_GPUS", "") for environment in environments] == given
    assert eventually(lambda: "nvtop-py" not in steps(lab))


def test_gpus_are_counted_over_their_types_and_for_the_right_job():
    details = (
        "JobId=7 JobName=a\n   NumNodes=3\n"
        "     Nodes=n[1-2] CPU_IDs=0-3 Mem=10 GRES=gpu:a100:2(IDX:0-1),gpu:1g.10gb:3(IDX:2-4),nic:1(IDX:0)\n"
        "     Nodes=n3 CPU_IDs=0 Mem=10 GRES=\n\n"
        "JobId=71 JobName=b\n     Nodes=n3 CPU_IDs=1 Mem=10 GRES=gpu:4(IDX:0-3)\n"
    )
    assert gpus_by_node(details, "7") == {"n1": 5, "n2": 5, "n3": 0}


def test_a_collector_that_is_killed_is_started_again_without_disturbing_the_other(lab):
    with StreamWatch("--job", running(lab, "sleep 300", "--gpus=4")) as watching:
        watching.until_samples()
        lab.processes("node2", "collect")[0].kill()
        assert "killed" in watching.problem_of("node2")
        watching.until_samples()
        assert not watching.events("node1", "lost")
        assert lab.processes("node2", "collect")[0].environ()["SLURM_STEP_GPUS"] == "0,1"
        assert [
            arrival.message.kind
            for arrival in watching.stream.finish(60)
            if isinstance(arrival.message, Event)
        ] == ["ended"] * 2


def test_a_missing_install_is_named_for_its_node(lab):
    with StreamWatch("--job", running(lab), "--remote-command", "/not/shared/nvtop-py") as watching:
        assert "not installed there" in watching.problem_of("node2")


def test_the_step_ends_when_the_viewer_is_killed_and_the_job_goes_on(lab):
    job = running(lab)
    lab.start("login", *NVTOP_PY, "status", "--window", "120", "--job", job)
    eventually(lambda: all(lab.processes(node, "collect") for node in NODES))
    lab.processes("login", "status")[0].kill()
    assert eventually(lambda: "nvtop-py" not in steps(lab))
    assert [node["state"] for node in status_json("--job", job)["nodes"]] == ["live", "live"]


def test_a_job_that_is_not_running_is_refused(lab):
    for job, complaint in [("999", "has no job 999"), (submit(lab, "true", "--hold"), "is pending")]:
        with pytest.raises(UserError, match=complaint):
            StreamWatch("--job", job)


def test_run_inside_an_allocation_watches_all_of_its_nodes_unasked(lab):
    recording = f"{SHARED}/run.jsonl.zst"
    command = [*NVTOP_PY, "run", "--record", recording, "--", MPIEXEC, "-n", "2", *LATE_LAST_RANK, "2"]
    job = submit(lab, shlex.join(command), "--wait")
    assert "rounds 10" in (lab.folder / f"{job}.out").read_text()
    (summed,) = json.loads(lab.run("login", *NVTOP_PY, "report", recording, "--json").stdout)["jobs"]
    assert [rank["host"] for rank in summed["ranks"]] == ["node1", "node2"]
    assert {function["name"]: function["calls"] for function in summed["functions"]}["Allreduce"] == 20
