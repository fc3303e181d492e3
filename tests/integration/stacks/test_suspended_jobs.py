"""Real MPI jobs that are suspended, by each means that a site has."""

import os
import re
import signal
import subprocess
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.commands import NVTOP_PY
from tests.support.job_watch import JobWatch
from tests.support.mpi_installs import MPICH_5
from tests.support.processes import eventually, terminate_tree
from tests.support.requirements import program, require_root

CGROUPS = Path("/sys/fs/cgroup")
MANUAL = Path(__file__).parents[3] / "docs/alerts.md"


@contextmanager
def signalled(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


@contextmanager
def frozen(pids, hierarchy, switch, on, off):
    require_root()
    folder = hierarchy / f"nvtop-py-test-{uuid.uuid4().hex}"
    folder.mkdir()
    for pid in pids:
        (folder / "cgroup.procs").write_text(str(pid))
    (folder / switch).write_text(on)
    try:
        yield
    finally:
        (folder / switch).write_text(off)
        for pid in pids:
            (hierarchy / "cgroup.procs").write_text(str(pid))
        folder.rmdir()


MEANS = {"signal": signalled}
if (CGROUPS / "freezer").exists():
    MEANS["freezer 1"] = lambda pids: frozen(pids, CGROUPS / "freezer", "freezer.state", "FROZEN", "THAWED")
for unified in (folder for folder in (CGROUPS, CGROUPS / "unified") if (folder / "cgroup.procs").exists()):
    MEANS["freezer 2"] = lambda pids, top=unified: frozen(pids, top, "cgroup.freeze", "1", "0")


@pytest.mark.parametrize("means", MEANS)
def test_a_suspended_job_is_said_to_be_so_and_is_in_no_stall(means, tmp_path):
    with JobWatch() as watch:
        watch.session.stall_s = 2.0
        watch.start(MPICH_5, 2, MPICH_5.compile("stories.c"), "exchange", tmp_path / "never")
        watch.until(
            lambda: watch.jobs() and all(name == "Sendrecv" for name in watch.jobs()[0].current.names)
        )
        seen = []

        def findings_until(condition):
            watch.until(lambda: seen.extend(watch.findings().values()) or condition())

        with MEANS[means](watch.jobs()[0].members.pids):
            findings_until(lambda: watch.jobs()[0].current.age_s.max() > 3)
            (finding,) = watch.findings().values()
        findings_until(lambda: "rank-stalled" not in watch.findings())
    how = "suspended by a signal" if means == "signal" else "frozen with its cgroup"
    assert re.fullmatch(rf"stories has been {how} for [\d.]+ s\.", finding.summary)
    assert {(f.severity, f.cause) for f in seen if f.id == "rank-stalled"} == {("info", "suspended")}


@pytest.mark.parametrize("stopped", ["the ranks", "run as well"])
def test_the_manuals_recipe_spares_a_suspended_job_and_ends_a_deadlocked_one(stopped, tmp_path):
    program("jq")
    (recipe,) = re.findall(r"""--on-finding '([^']*kill "\$NVTOP_PY_PID"[^']*)'""", MANUAL.read_text())
    job = MPICH_5.command(2, MPICH_5.compile("stories.c"), "exchange", tmp_path / "deadlock")
    words = [*NVTOP_PY, "run", "--no-ui", "--stall=3", "--on-finding", recipe, "--", *job]
    with (tmp_path / "said").open("w") as said:
        run = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=said, stderr=said)
    try:
        below = lambda: psutil.Process(run.pid).children(recursive=True)  # noqa: E731
        ranks = lambda: [p for p in below() if p.name() == "stories" and sum(p.cpu_times()[:2]) > 0.5]  # noqa: E731
        eventually(lambda: len(ranks()) == 2)
        time.sleep(1.5)  # for the monitor to see them run
        with signalled(
            [p.pid for p in ranks()] if stopped == "the ranks" else [run.pid, *(p.pid for p in below())]
        ):
            time.sleep(6)
        used_s = sum(ranks()[0].cpu_times()[:2])
        eventually(lambda: run.poll() is not None or sum(ranks()[0].cpu_times()[:2]) > used_s + 0.2)
        time.sleep(2)  # for the rules to judge the job that has been resumed
        assert run.poll() is None and "rank-stalled" not in (tmp_path / "said").read_text()
        (tmp_path / "deadlock").touch()
        assert run.wait(60) != 0
    finally:
        terminate_tree(run)
    assert "critical rank-stalled started: Deadlock" in (tmp_path / "said").read_text()
