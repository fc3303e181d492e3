"""What the Ranks pane and the rules make of real jobs."""

import os
import re
import subprocess
import sys

from nvtop_py.widgets.panes.ranks.pane import RanksPane
from tests.support.job_json import job_json
from tests.support.job_watch import JobWatch
from tests.support.mpi_installs import MPICH_5, OPEN_MPI_4
from tests.support.requirements import require_programs, require_two_cores
from tests.support.simulation import drawn


def test_gromacs_pme_ranks_are_a_group_of_their_own(tmp_path):
    from screenshots.gromacs_report import SETTINGS, TOPOLOGY

    require_programs("gmx", "gmx_mpi")
    (tmp_path / "topol.top").write_text(TOPOLOGY)
    (tmp_path / "grompp.mdp").write_text(SETTINGS.format(steps=10**6))
    for command in ("gmx solvate -cs spc216.gro -box 3.73 3.73 3.73 -o conf.gro -p topol.top", "gmx grompp"):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    for ranks in (2, 3):
        with JobWatch() as watch:
            watch.start(OPEN_MPI_4, ranks, "gmx_mpi", "mdrun", "-ntomp", 1, "-npme", 1, cwd=tmp_path)
            watch.until(
                lambda: watch.jobs() and len(watch.jobs()[0].roles) > 1 and watch.jobs()[0].watched_s > 3
            )
            (job,) = watch.jobs()
            assert [group["ranks"] for group in job_json(job)["groups"]] == [[*range(ranks - 1)], [ranks - 1]]
            assert job.straggler != ranks - 1
            pane = RanksPane(None)
            pane.preferred_run = job.run
            assert re.search(rf"role B .* rank {ranks - 1} ", drawn(pane, watch.session, 98, 19))


def test_the_demo_job_has_a_slow_rank_and_ends_with_the_process_that_it_is_given():
    with JobWatch() as watch:
        parent = subprocess.Popen(["sleep", "200"])
        watch.processes.append(parent)
        watch.start(MPICH_5, 4, sys.executable, "-m", "nvtop_py.demo.job", parent.pid)
        watch.until(lambda: any(job.straggler == 3 and job.watched_s > 2 for job in watch.jobs(2)))
        parent.kill()
        assert watch.processes[1].wait(60) == 0


def test_real_ranks_pinned_to_one_core_get_a_warning():
    require_two_cores()
    core = min(os.sched_getaffinity(0))
    with JobWatch() as watch:
        watch.start(MPICH_5, 2, "taskset", "-c", core, MPICH_5.compile("stories.c"), "none")
        finding = watch.until(lambda: watch.findings().get("ranks-share-core"))
    assert finding.summary == f"2 ranks of stories are bound to core {core}."
