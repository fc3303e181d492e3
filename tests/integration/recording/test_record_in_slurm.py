"""Recording a batch job on two hosts made of namespaces, under a real Slurm."""

import json
import shlex
import sys

import pytest

from tests.support.commands import NVTOP_PY, report
from tests.support.namespace_lab import NODES, SHARED, Lab
from tests.support.paths import PROGRAMS
from tests.support.processes import eventually

JOB = shlex.join([sys.executable, str(PROGRAMS / "timed_job.py"), "60", str(SHARED)])
OURS = shlex.join(NVTOP_PY)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("slurm")) as lab:
        lab.start_slurm()
        yield lab


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("wrapped", f"srun --mpi=pmi2 {OURS} wrap --record {SHARED}/wrapped -- {JOB}"),
        ("watched", f"{OURS} run --record {SHARED}/watched -- srun --mpi=pmi2 {JOB}"),
    ],
    ids=["wrap", "run"],
)
def test_a_batch_jobs_report_spans_its_nodes_with_exact_counts(lab, name, script):
    flags = ["--nodes=2", "--ntasks=2", "--mem=1000", f"--output={SHARED}/{name}.out"]
    lab.run("login", "sbatch", *flags, "--wrap", f"{script}; touch {SHARED}/{name}.done", check=True)
    eventually((lab.folder / f"{name}.done").exists)
    summary = report(lab.folder / name)
    (job,) = summary["jobs"]
    calls = {function["name"]: function["calls"] for function in job["functions"]}
    assert [rank["host"] for rank in job["ranks"]] == list(NODES)
    assert (calls["Allreduce"], calls["Finalize"], job["straggler"], summary["warnings"]) == (120, 2, 1, [])
    early, late = (json.loads((lab.folder / f"timers-{rank}").read_text())["allreduces"] for rank in (0, 1))
    waited_s = sum(max(ours_s - theirs_s, 0) for (_, ours_s), (_, theirs_s) in zip(early, late, strict=True))
    assert job["ranks"][0]["wait_s"] >= 0.95 * waited_s  # the rest is in Barrier and Finalize
