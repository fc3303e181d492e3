"""The aarch64 wheel on Debian 13, on an emulated processor with pointer authentication."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.support.guests import SYSTEMS, Guest, install_wheel
from tests.support.paths import PROGRAMS

pytestmark = pytest.mark.timeout(900)
ROOT = SYSTEMS / "aarch64"
PACKAGES = "usr/local/lib/python3.13/dist-packages"
NVTOP_PY = "python3 -m nvtop_py"
# What `nvtop-py stacks` has its collector do. That command gives up on a collector that starts so slowly.
TAKE_STACKS = """
import json, sys
from nvtop_py.collectors.stacks.helper import take_stacks
from nvtop_py.model.requests import TakeStacks
found = take_stacks(TakeStacks(1, tuple(map(int, sys.argv[1:])), 3.0))
print(json.dumps([[frame.function for frame in process.native[0].frames] for process in found]))
"""


@pytest.fixture(scope="module")
def guest():
    python = f"--python={SYSTEMS}/python3.13/bin/python"
    install_wheel(
        "aarch64", python, "--python-platform=aarch64-manylinux_2_28", f"--target={ROOT / PACKAGES}"
    )
    libraries = ROOT / "usr/lib/aarch64-linux-gnu"
    flags = ["-target", "aarch64-linux-gnu", "-mbranch-protection=standard", "-O1", "-g"]
    mpi = [f"-I{libraries}/mpich/include", libraries / "libmpich.so.12"]
    compiler = [sys.executable, "-m", "ziglang", "cc"]
    subprocess.run([*compiler, *flags, PROGRAMS / "waits_for_file.c", *mpi, "-o", ROOT / "job"], check=True)
    with Guest("aarch64", ROOT, f"/{PACKAGES}/bin") as guest:
        guest.run("grep -qw paca /proc/cpuinfo", user="root")
        yield guest


def test_a_job_is_measured_and_the_stacks_of_a_sleeping_and_a_spinning_rank_have_names(guest):
    script = f"""
    {NVTOP_PY} run --no-stacks --record r -- mpiexec.mpich -n 2 /job go > /exchange/printed 2>&1 &
    until grep -qs waiting /exchange/printed; do kill -0 $!; sleep 1; done
    python3 -c {shlex.quote(TAKE_STACKS)} $(grep -lx job /proc/[0-9]*/comm | cut -d/ -f3) > /exchange/stacks
    touch go; wait $!
    {NVTOP_PY} report --json r > /exchange/report
    """
    guest.run(script, user="root")
    (job,) = json.loads((guest.exchange / "report").read_text())["jobs"]
    assert {function["name"]: function["calls"] for function in job["functions"]}["Barrier"] == 50
    stacks = json.loads((guest.exchange / "stacks").read_text())
    assert sorted(stack[-2:] for stack in stacks) == [["MPI_Bcast", "main"], ["fetch_input", "main"]], stacks
