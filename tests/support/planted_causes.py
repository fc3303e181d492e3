"""Real jobs whose last rank is late or stuck for a known reason, in C, Fortran and Python."""

import os
import subprocess
import sys
from contextlib import closing, contextmanager

import psutil

from nvtop_py.collectors.options import Options
from nvtop_py.session.session import Session
from nvtop_py.session.stack_requester import StackRequester
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.local import local_route
from tests.support.mpi_installs import MPICH_4, MPICH_5, OPEN_MPI_4
from tests.support.paths import PROGRAMS
from tests.support.processes import eventually, free_port, terminate_tree
from tests.support.requirements import require_torch

SCRIPT = PROGRAMS / "planted_causes.py"


def line_of(source, text):
    """The number of the first line of a program that holds `text`."""
    lines = (PROGRAMS / source).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def _start(language, case, ranks, folder, probed):
    if language in ("gloo", "nccl"):
        require_torch()
        world = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        environment = os.environ | world | {"OMP_NUM_THREADS": "1"}
        return [
            subprocess.Popen(
                [sys.executable, SCRIPT, language, case],
                env=environment | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
                cwd=folder,
                stdout=subprocess.PIPE,
            )
            for rank in range(ranks)
        ]
    if language == "python":
        mpi, program = MPICH_5, [MPICH_5.python, SCRIPT, "mpi"]
    else:
        mpi = MPICH_4 if language == "c" else OPEN_MPI_4
        program = [mpi.compile(f"planted_causes.{'c' if language == 'c' else 'f90'}", "-g", "-O2")]
    return [mpi.start(ranks, *program, case, probed=probed, cwd=folder)]


@contextmanager
def planted(language, case, folder, ranks=2, probed=False):
    """`language` is c, fortran, python (mpi4py), gloo or nccl. Gives the ranks' pids once they work."""
    started = _start(language, case, ranks, folder, probed)
    try:
        if language in ("gloo", "nccl"):
            assert [process.stdout.readline() for process in started] == [b"ready\n"] * ranks
            yield [process.pid for process in started]
        else:
            assert started[0].stdout.readline().startswith("ready")
            yield eventually(lambda: ranks_below(started[0].pid, ranks))
    finally:
        for process in started:
            terminate_tree(process)


def ranks_below(launcher, ranks):
    found = {}
    for process in psutil.Process(launcher).children(recursive=True):
        variables = process.environ()
        if rank := variables.get("PMI_RANK") or variables.get("OMPI_COMM_WORLD_RANK"):
            found.setdefault(int(rank), process.pid)
    return [found[rank] for rank in range(ranks)] if len(found) == ranks else None


@contextmanager
def slow_loader(device):
    """The pid of a training loop that waits for its DataLoader's one worker."""
    require_torch()
    trainer = subprocess.Popen([sys.executable, PROGRAMS / "slow_loader.py", device], stdout=subprocess.PIPE)
    try:
        trainer.stdout.readline()
        yield trainer.pid
    finally:
        terminate_tree(trainer)


def watch(pids, seconds, stall_s=None, interval_s=1.0, pause=False):
    """Follows a real collector as the monitor does. Gives the time, the session and the job's findings."""
    with closing(LiveStream([local_route()], Options(interval_s))) as stream:

        def send(node, request):  # other jobs on the machine are left alone
            return set(request.pids) <= set(pids) and stream.request(node, request)

        began_s = stream.now_s()
        session, requester = Session(stream.expected, began_s, stall_s), StackRequester(send, pause)
        while (elapsed_s := stream.now_s() - began_s) < seconds:
            session.ingest(stream.poll(1), stream.now_s())
            if requester.is_due(session.now_s):
                requester.update(session.snapshot)
            listed = session.snapshot.ordered[0].processes.by_pid
            jobs = {listed[pid].job for pid in pids if pid in listed}
            yield elapsed_s, session, [finding for finding in session.findings if finding.job in jobs]
