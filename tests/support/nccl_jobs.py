"""Jobs on a stand-in NCCL, under the real probe. Their times are planted, so the truth is known."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.probes import probe_file
from nvtop_py.collectors.processes.source import ProcessSource
from nvtop_py.collectors.ranks.source import RankSource
from nvtop_py.model.encoding import decode, encode
from nvtop_py.model.messages import Event, Layout
from nvtop_py.ranks.rows import run_row
from tests.support.collector_watch import CollectorWatch
from tests.support.cuda_jobs import build_libraries
from tests.support.paths import ROOT, SUPPORT

STANDIN = SUPPORT / "standin_nccl" / "nccl.c"
PROBE_SOURCES = ROOT / "collectors" / "probes"
COMPILE = ["cc", "-O1", "-pthread", "-Wall", "-Werror", f"-I{PROBE_SOURCES / 'nccl'}"]
MB = 2**20


@functools.cache
def _build_folder():
    folder = tempfile.TemporaryDirectory(prefix="standin-nccl-")
    driver = [build_libraries(Path(folder.name), cupti=None) / "libcuda.so.1", f"-Wl,-rpath,{folder.name}"]
    library = f"{folder.name}/libnccl.so.2"
    subprocess.run([*COMPILE, "-shared", "-fPIC", STANDIN, *driver, "-o", library], check=True)
    return folder


def rank_command(before=""):
    """Python loads the stand-in privately, as PyTorch loads NCCL."""
    library = f"{_build_folder().name}/libnccl.so.2"
    return [sys.executable, "-c", f"{before}\nimport ctypes; ctypes.CDLL({library!r}).main()"]


class Plan:
    """What each rank calls, and when. A collective starts when a rank arrives, and ends for all at once."""

    def __init__(self, size):
        self.size = size
        self.lines = [[] for _ in range(size)]
        self.now_us = [0] * size
        self.wait_us = [0] * size
        self.nccl_us = [0] * size
        self._members = []
        self.world = self.communicator(range(size))

    def communicator(self, members, thread=0):
        number, members = len(self._members), list(members)
        self._members.append((members, thread))
        for position, rank in enumerate(members):
            hashed = (number + 1) * 0x9E3779B97F4A7C15 % 2**64
            self.lines[rank].append(f"{thread} init {number} {hashed} {len(members)} {position}")
        return number

    def work(self, us, ranks=None):
        for rank in range(self.size) if ranks is None else ranks:
            self.now_us[rank] += us

    def collective(self, communicator=0, function="AllReduce", floats=MB, transfer_us=1000, verb="call"):
        members, _ = self._members[communicator]
        self._meet(
            communicator, dict.fromkeys(members, f"{function} {floats} ncclFloat32 -1"), transfer_us, verb
        )

    def send(self, communicator, sender, receiver, floats=MB, transfer_us=1000):
        members, _ = self._members[communicator]
        tasks = {
            sender: f"Send {floats} ncclFloat32 {members.index(receiver)}",
            receiver: f"Recv {floats} ncclFloat32 {members.index(sender)}",
        }
        self._meet(communicator, tasks, transfer_us, "call")

    def all_to_all(self, floats, transfer_us, verb="call"):
        """`floats` gives what each rank exchanges with each of the others. With none, it leaves them out."""
        tasks = {
            rank: " ".join(
                f"{way} {floats(rank, peer)} ncclFloat32 {peer}"
                for peer in range(self.size)
                for way in ("Send", "Recv")
                if floats(rank, peer)
            )
            for rank in range(self.size)
        }
        self._meet(self.world, tasks, transfer_us, verb)

    def call(self, rank, tasks, communicator=0, start_us=None, stop_us=-1, verb="call"):
        """One line of a rank's script. By default the call never ends."""
        start_us = self.now_us[rank] if start_us is None else start_us
        thread = self._members[communicator][1]
        self.lines[rank].append(f"{thread} {verb} {communicator} {start_us} {stop_us} {tasks}")

    def _meet(self, communicator, tasks, transfer_us, verb):
        last_us = max(self.now_us[rank] for rank in tasks)
        for rank, task in tasks.items():
            self.call(rank, task, communicator, stop_us=last_us + transfer_us, verb=verb)
            self.wait_us[rank] += last_us - self.now_us[rank]
            self.nccl_us[rank] += last_us + transfer_us - self.now_us[rank]
            self.now_us[rank] = last_us + transfer_us

    def write(self, folder):
        """The variables with which a rank finds its script."""
        for rank, lines in enumerate(self.lines):
            (folder / str(rank)).write_text("\n".join(lines) + "\n")
        return {"STANDIN_NCCL_SCRIPTS": str(folder)}

    def variables(self, rank):
        """As torchrun sets them."""
        return {
            "MASTER_ADDR": "head",
            "MASTER_PORT": "29500",
            "RANK": str(rank),
            "WORLD_SIZE": str(self.size),
        }


class Job:
    def __init__(self, processes):
        self.processes = processes

    def played(self):
        """Wait for the scripts' ends. Gives each rank's plugin, and notes how many CUDA events it holds."""
        answers = [process.stdout.readline().split() for process in self.processes]
        self.events = [int(events) for _, events in answers]
        return [name for name, _ in answers]

    def end(self):
        for process in self.processes:
            process.stdin.close()
        return [process.wait(60) for process in self.processes]


@contextlib.contextmanager
def started(plan, folder, nodes=None, command=None, per_rank=None, **variables):
    """`nodes` are probe folders that stand for nodes; the ranks fill them in equal blocks."""
    shared = os.environ | {"NCCL_PROFILER_PLUGIN": probe_file("nccl")} | plan.write(folder) | variables
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(plan.size):
            environment = shared | (per_rank or plan.variables)(rank)
            if nodes:
                environment["NVTOP_PY_PROBE_DIR"] = str(nodes[rank * len(nodes) // plan.size])
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes.append(
                stack.enter_context(subprocess.Popen(command or rank_command(), env=environment, **pipes))
            )
            stack.callback(processes[-1].kill)
        yield Job(processes)


def node_collector(with_processes=False):
    sources = {"processes": ProcessSource()} if with_processes else {}
    return Collector(local_hello(1.0), sources | {"ranks": RankSource(Options(sampling=False))})


class NcclWatch(CollectorWatch):
    """Each of `folders` stands for a node; without any, the test's own probe folder is watched."""

    def __init__(self, *folders, stall_s=None):
        collectors = {}
        for number, folder in enumerate(folders or [None]):
            with pytest.MonkeyPatch.context() as patch:
                if folder:
                    patch.setenv("NVTOP_PY_PROBE_DIR", str(folder))
                collectors[f"node{number}"] = node_collector()
        super().__init__(collectors)
        self.session.stall_s = stall_s or self.session.stall_s

    def whole_run(self):
        (job,) = self.session.snapshot.ranks.jobs
        return run_row(self.session.snapshot, job)

    def finding(self, finding_id, when=lambda finding: True):
        return self.until(
            lambda: next((f for f in self.session.findings if f.id == finding_id and when(f)), None)
        )


def collected(with_processes=False):
    """The layout and sample of the ranks, from a collector that starts only now."""
    with contextlib.closing(node_collector(with_processes)) as collector:
        messages = [decode(encode(each)) for each in collector.tick(time.monotonic(), time.time(), last=True)]
    assert not any(isinstance(message, Event) for message in messages), messages
    return next(each.ranks for each in messages if isinstance(each, Layout)), messages[-1].ranks


def rows(values, columns):
    return [dict(zip(columns, values[at:], strict=False)) for at in range(0, len(values), len(columns))]
