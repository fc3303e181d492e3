"""`--user` and `--mine` on real processes of two users."""

import getpass
import os
import subprocess

import pytest

from tests.support.commands import nvtop_py, report
from tests.support.mpi_installs import MPICH_5
from tests.support.recordings import text_of
from tests.support.requirements import require_root
from tests.support.standin_driver import StandIn


@pytest.mark.alone  # in a pid namespace, the driver's pids are not believed
def test_a_recording_has_nothing_of_another_users_process(tmp_path):
    require_root()
    driver = StandIn(tmp_path, "dgx-a100")
    with (
        subprocess.Popen(["cat", "-", "ours"], stdin=-1, stderr=-3) as ours,
        subprocess.Popen(["cat", "-", "theirs"], stdin=-1, stderr=-3, user="nobody") as theirs,
    ):
        with driver.changing() as machine:
            machine.gpus[0].work(ours.pid)
            machine.gpus[1].work(theirs.pid)
        for name, flags, expected in (("a", ["--mine"], "ours"), ("b", ["--user", "nobody"], "theirs")):
            nvtop_py("record", tmp_path / name, "--duration", 0.5, *flags, env=os.environ | driver.variables)
            assert [
                word for word in ("ours", "theirs") if f'"{word}"'.encode() in text_of(tmp_path / name)
            ] == [expected]


def test_the_probes_of_another_users_job_are_not_read(tmp_path):
    job = MPICH_5.command(2, MPICH_5.python, "-c", "from mpi4py import MPI; import time; time.sleep(1.5)")
    other = "root" if os.geteuid() else "nobody"
    nvtop_py("run", "--user", other, "--record", tmp_path / "other", "--", *job)
    nvtop_py("run", "--mine", "--record", tmp_path / "own", "--", *job)
    assert report(tmp_path / "other")["jobs"] == []
    (own,) = report(tmp_path / "own")["jobs"]
    assert (own["user"], own["source"]) == (getpass.getuser(), "probe")


def test_a_choice_that_would_show_nothing_is_refused(tmp_path):
    assert "no user 'no-such-user'" in nvtop_py("status", "--user", "no-such-user", status=2).stderr
    assert "needs a name" in nvtop_py("status", "--user", "", status=2).stderr
    assert "give --user to" in nvtop_py("status", "--mine", "--connect", tmp_path / "socket", status=2).stderr
