"""Everyday hangs of real jobs, each told to the end of its sentence."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from nvtop_py.collectors.stacks.helper import take_stacks
from nvtop_py.model.requests import TakeStacks
from nvtop_py.stacks.rows import ProcessRef, group_state, merge
from nvtop_py.stacks.stalls import stall_of
from tests.support.commands import nvtop_py
from tests.support.live_findings import live_findings
from tests.support.mpi_installs import GIVE_WAY, MPICH_4, MPICH_5
from tests.support.processes import terminate_tree
from tests.support.requirements import require_root, require_torch


@contextmanager
def hanging(folder, *program, probed=False):
    with (folder / "output").open("w") as output:
        environment = MPICH_5.environment(probed)
        job = subprocess.Popen(MPICH_5.command(2, *program), env=environment, cwd=folder, stderr=output)
    try:
        yield
    finally:
        terminate_tree(job)


def stall(story, folder, probed=False, **how):
    with (
        hanging(folder, MPICH_5.compile("hangs.c", "-g", "-O0"), story, probed=probed),
        live_findings() as live,
    ):
        return live.stall("hangs", **how)


def test_the_process_at_the_other_end_of_a_pipe_is_named(tmp_path):
    finding = stall("pipe", tmp_path)
    assert re.search(
        r"rank 1: it is blocked on a pipe, in send_to_viewer \(hangs.c:\d+\); "
        r"sleep \(pid \d+\) has the other end",
        finding.summary,
    )


@pytest.mark.parametrize(("story", "probed", "ranks"), [("lock", False, (1,)), ("all-lock", True, ())])
def test_the_holder_of_a_lock_is_named_also_if_all_ranks_wait_for_it(story, probed, ranks, tmp_path):
    with (tmp_path / "results.db").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        finding = stall(story, tmp_path, probed)
    assert f"waiting for a lock on {tmp_path}/results.db, in lock_results" in finding.summary
    assert finding.summary.endswith(f"(pid {os.getpid()}) holds the lock.")
    assert (finding.ranks, finding.cause) == (ranks, "blocked")


def test_the_threads_that_a_rank_joins_are_shown(tmp_path):
    finding = stall("threads", tmp_path)
    assert finding.where.function == "writer"
    assert "reader (hangs.c" in finding.evidence and "drain (hangs.c" in finding.evidence


@pytest.mark.parametrize(
    ("story", "says"),
    [
        ("spin", "waiting for rank 1: it is working, in spin_on_flag"),
        ("wrong-tag", "rank 0: Barrier < main"),
        ("finalize", "waiting for rank 1: it has left the program for Finalize"),
    ],
)
def test_a_hang_without_a_probe_is_a_warning_with_its_place(story, says, tmp_path):
    finding = stall(story, tmp_path, condition=bool)
    assert finding.severity == "warning" and says in finding.summary


def test_a_rank_that_skips_a_collective_write_is_named(tmp_path):
    finding = stall("skips-write", tmp_path, probed=True, condition=lambda finding: finding.ranks)
    assert re.fullmatch(
        r"Rank 0 in File_write_at_all for [\d.]+ s; rank 1 has skipped it for File_close\.", finding.summary
    )
    assert (finding.severity, finding.ranks) == ("critical", (1,))


def test_a_rank_that_raised_is_named_with_its_exception_but_not_its_message(tmp_path):
    (tmp_path / "solver.py").write_text(
        f"from mpi4py import MPI; {GIVE_WAY}\nif MPI.COMM_WORLD.rank: raise KeyError('hunter' + '2')\n"
        "MPI.COMM_WORLD.Barrier()"
    )
    with hanging(tmp_path, MPICH_5.python, "solver.py", probed=True), live_findings() as live:
        finding = live.stall("solver.py")
    assert finding.summary.endswith(
        "rank 1 has left the program for Finalize: it raised KeyError in <module> (solver.py:2)."
    )
    assert (finding.severity, finding.cause, finding.ranks) == ("critical", "exception", (1,))
    assert "py-spy" not in finding.evidence and "hunter2" not in repr(finding)


@pytest.mark.parametrize("building", [False, True], ids=["stale", "held"])
def test_ranks_that_wait_for_pytorchs_build_lock_stall_unless_its_holder_builds(building, tmp_path):
    require_torch()
    (lock := tmp_path / "py311_cpu/fused/lock").parent.mkdir(parents=True)
    waits = f"from torch.utils.file_baton import FileBaton\nprint(flush=True)\nFileBaton('{lock}').wait()"
    with lock.open("w") as held:
        started = [subprocess.Popen(["yes"], stdin=held, stdout=subprocess.DEVNULL)] if building else []
    environment = os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path)}
    started.append(rank := subprocess.Popen([sys.executable, "-c", waits], env=environment, stdout=-1))
    try:
        rank.stdout.readline()
        processes = {ProcessRef("node", rank.pid): take_stacks(TakeStacks(1, (rank.pid,), 1))[0]}
    finally:
        for process in started:
            terminate_tree(process)
    holder = f"yes (pid {started[0].pid})" if building else "no process that we can see"
    assert group_state(merge(processes)[0]) == f"waiting for a lock on {lock}; {holder} holds the lock"
    assert stall_of(processes, 1, 0).certain is not building


@pytest.fixture
def hang_of_another_user():
    require_root()
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        program = shutil.copy(MPICH_4.compile("hangs.c", "-g", "-O0"), name)
        job = subprocess.Popen(MPICH_4.command(2, program, "pipe"), cwd=name, user="nobody", group="nogroup")
        try:
            yield
        finally:
            terminate_tree(job)


def test_root_suspects_another_users_hang_and_says_what_would_tell(hang_of_another_user):
    with live_findings() as live:
        finding = live.stall("hangs", condition=bool)
        assert "rank-imbalance" not in [
            other.id for other in live.session.findings if other.job == finding.job
        ]
    assert re.fullmatch(
        r"Suspected stall: hangs has stood still for .*, waiting for rank 1\.", finding.summary
    )
    assert "--all-users" in finding.advice and finding.severity == "warning"


def test_with_all_users_root_names_it_through_a_helper_that_runs_as_the_owner(hang_of_another_user):
    def helper_of_owner():
        helpers = (p for p in psutil.process_iter(["cmdline", "username"]) if p.info["username"] == "nobody")
        return any("nvtop_py.collectors.stacks.helper" in (p.info["cmdline"] or ()) for p in helpers)

    with live_findings(all_users=True) as live:
        live.until(helper_of_owner)
        assert live.stall("hangs").where.function == "send_to_viewer"


def test_a_server_without_a_token_refuses_all_users():
    require_root()
    assert "--token-file" in nvtop_py("serve", "--all-users", "--listen=127.0.0.1:0", status=2).stderr
