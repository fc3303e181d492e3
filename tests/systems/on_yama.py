"""The x86-64 wheel, for an ordinary user, under Ubuntu's defaults: Yama, and perf_event_paranoid 4."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.guests import Guest, install_wheel
from tests.support.mpi_installs import MPICH_4

pytestmark = pytest.mark.timeout(900)
# The first reading of a file from this machine is slow, and must not count towards a timeout.
READ_FILES = "python -c 'import nvtop_py.collectors.sources, nvtop_py.collectors.stacks.helper'"
# Its worker is a fork, as a DataLoader's are.
FORKS = """
import os, time
def decode_image():
    while not os.path.exists("go"):
        time.sleep(0.3)
def next_batch(worker):
    print(os.getpid(), worker, flush=True)
    os.wait()
next_batch(worker) if (worker := os.fork()) else decode_image()
"""


@pytest.fixture(scope="module")
def guest():
    with tempfile.TemporaryDirectory(prefix="nvtop-py-wheel-") as folder:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        install_wheel("x86_64", f"--python={folder}/bin/python")
        shutil.copy(MPICH_4.compile("waits_for_file.c", "-g"), f"{folder}/bin/job")
        Path(folder, "bin/forks.py").write_text(f"#!{folder}/bin/python{FORKS}")
        Path(folder, "bin/forks.py").chmod(0o755)
        with Guest("x86_64", "/", f"{folder}/bin") as guest:
            above = " ".join(map(str, [folder, *Path(sys.base_prefix).parents]))
            settings = "kernel.yama.ptrace_scope=1 kernel.perf_event_paranoid=4"
            guest.run(f"chmod o+rx {above}; sysctl {settings}; {READ_FILES}", user="root")
            yield guest


def test_a_second_terminal_gets_the_stacks_of_a_run_and_of_its_forked_worker(guest):
    script = """
    nvtop-py run -- forks.py > pids 2> /dev/null &
    until [ -s pids ]; do kill -0 $!; sleep 1; done
    ! py-spy dump --nonblocking --pid $(cut -d" " -f1 pids) > /dev/null 2>&1 || echo Yama is off
    nvtop-py stacks --json $(cat pids)
    touch go; wait $!
    """
    groups = json.loads(guest.run(script))["groups"]
    assert sorted(group["frames"][0]["function"] for group in groups) == ["decode_image", "next_batch"]


def test_a_job_that_we_did_not_start_shows_what_it_sleeps_on_and_what_was_refused(guest):
    script = """
    mkfifo requests
    python -c "print(flush=True); open('requests')" > started &
    until [ -s started ]; do sleep 1; done
    nvtop-py stacks $! || true
    kill $!
    """
    printed = " ".join(guest.run(script).split())
    assert "pipe" in printed and "asleep" not in printed
    assert printed.count("Yama") == 1 and "nvtop-py run" in printed


def test_an_unprobed_hang_is_found_without_sampling(guest):
    script = """
    mkfifo go
    timeout 150 mpiexec.mpich -n 2 job go > printed &
    until grep -qs waiting printed; do kill -0 $!; sleep 1; done
    cat printed
    nvtop-py record r --stall 3 --duration 20
    : > go; wait $!
    """
    assert re.search("rank-stalled started: .* waiting for rank 1", guest.run(script))
