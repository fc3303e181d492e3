"""NCCL's log files, as the collector follows them, and `--nccl-log`."""

import contextlib
import json
import os
import stat
import sys
import time
from pathlib import Path

import pytest

from nvtop_py.collectors.nccl.logs import NcclLogs
from nvtop_py.collectors.source import Moment
from nvtop_py.model.gpus import GpuInfo, GpuLayout
from nvtop_py.model.messages import Layout
from nvtop_py.model.processes import ProcessInfo, ProcessLayout
from nvtop_py.model.ranks import Transport
from tests.support.commands import nvtop_py

HOST = os.uname().nodename.partition(".")[0]
GPUS = tuple(GpuInfo(index, f"GPU-{index}", "H100", f"0000:{0x1B + index:02X}:00.0") for index in range(8))
PRINT_VARIABLES = "import json, os; print(json.dumps(dict(os.environ)))"


class Node:
    """Ranks 0 and 1 of a job of 16, each with the GPUs that `held` gives. Both are this process inside."""

    def __init__(self, pattern, held=([0], [1]), **fields):
        fields = {"tuning": {"NCCL_DEBUG_FILE": str(pattern)}} | fields
        self.processes = tuple(
            ProcessInfo(
                os.getpid(), rank, inner_pid=100 + rank, job="j", rank=rank, size=16,
                gpus_held=tuple(GPUS[index].uuid for index in indices), **fields,
            )
            for rank, indices in enumerate(held)
        )  # fmt: skip
        self.logs = NcclLogs()

    def read(self, mono_s=0.0, ended=False):
        layout = Layout(gpus=GpuLayout(GPUS), processes=ProcessLayout(() if ended else self.processes))
        return self.logs.read((), Moment(mono_s, time.time(), True, layout))


@pytest.fixture
def node(tmp_path):
    with contextlib.closing((node := Node(tmp_path / "%h.%p.log")).logs):
        yield node


def lines(rank, *texts):
    return "".join(f"{HOST}:{100 + rank}:7 [{rank}] {text}\n" for text in texts)


def log(folder, rank, *texts):
    with open(folder / f"{HOST}.{100 + rank}.log", "a") as file:
        file.write(lines(rank, *texts))


def communicator(rank, size):
    return f"NCCL INFO comm 0x3f09e340 rank {rank} nRanks {size} nNodes 2 localRanks 8 localRank 0 MNNVL 0"


def test_peers_get_their_world_ranks_where_the_log_tells_them_and_none_otherwise(tmp_path, node):
    log(
        tmp_path,
        0,
        communicator(0, 16),
        communicator(0, 2),
        "NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM",
        "NCCL INFO Channel 01/0 : 0[0] -> 1[1] via P2P/CUMEM",
        "NCCL INFO Channel 00/0 : 15[7] -> 0[0] [receive] via NET/IB/0/GDRDMA",
        "NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/0/GDRDMA",
    )
    log(
        tmp_path,
        1,
        communicator(1, 16),
        communicator(3, 4),
        "NCCL INFO Channel 00 : 3[1] -> 2[0] via SHM/direct/direct",
        "NCCL INFO Channel 00/0 : 1[1] -> 0[0] [send] via NET/Socket/0",
        "NCCL INFO Channel 00/0 : 3[1] -> 0[0] via P2P/MNNVL",
    )
    assert [entry.transports for entry in node.read()] == [
        (Transport("p2p", 1, 0, 1), Transport("net", 15, 0), Transport("net", None, 0)),
        (Transport("shm", 0, 1, 0), Transport("net", 0, 1, 0), Transport("p2p", None, 1)),
    ]


@pytest.mark.parametrize(
    ("logged", "held", "bus_ids", "real"),
    [
        pytest.param((0, 1), ([4], [6]), None, (4, 6), id="a container with two GPUs"),
        pytest.param((0, 0), ([4], [6]), None, (4, 6), id="a GPU for each task"),
        pytest.param((0, 1), ([4], [4, 6]), ("1f000", "21000"), (4, 6), id="a stray context"),
        pytest.param((0, 1), ([4], [4, 6]), None, (4, None), id="nothing tells which"),
    ],
)
def test_gpus_that_the_job_numbers_anew_get_this_nodes_numbers(tmp_path, logged, held, bus_ids, real):
    for own, other in ((0, 1), (1, 0)):
        if bus_ids:
            device = f"cudaDev {own} nvmlDev {logged[own]} busId {bus_ids[own]}"
            log(tmp_path, own, f"NCCL INFO ncclCommInitRank comm 0x1 rank {own} nranks 2 {device} commId 0x5")
        pair = f"{own}[{logged[own]}] -> {other}[{logged[other]}]"
        log(tmp_path, own, f"NCCL INFO Channel 00 : {pair} via SHM/direct/direct")
    with contextlib.closing((node := Node(tmp_path / "%h.%p.log", held)).logs):
        assert [entry.transports for entry in node.read()] == [
            (Transport("shm", 1, *real),),
            (Transport("shm", 0, *reversed(real)),),
        ]


def test_a_late_connection_half_a_line_and_the_last_words_of_a_dead_rank_are_read(tmp_path, node):
    assert node.read() == ()
    path, line = tmp_path / f"{HOST}.100.log", lines(0, "NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct")
    path.write_text(line[:-8])
    assert node.read() == ()
    with open(path, "a") as file:
        file.write(line[-8:])
    assert [transport.via for transport in node.read()[0].transports] == ["shm"]
    log(tmp_path, 0, *(f"misc/socket.cc:{n} NCCL WARN socket {n // 2} closed" for n in range(40)))
    assert node.read(1.0, ended=True)[0].warnings == tuple(f"socket {n} closed" for n in range(5))
    assert node.read(10.0, ended=True) == ()


def test_ranks_that_share_a_file_named_in_nccl_conf_each_get_their_own_lines(tmp_path):
    path = tmp_path / "100%.log"
    path.write_bytes(b"\0\xff" + (lines(0, "NCCL WARN zero") + lines(1, "NCCL WARN one")).encode())
    settings = {"/etc/nccl.conf": {"NCCL_DEBUG_FILE": f"{tmp_path}/100%%.log"}}
    with contextlib.closing((node := Node(None, tuning={}, nccl_files=settings)).logs):
        assert [entry.warnings for entry in node.read()] == [("zero",), ("one",)]


def test_a_log_that_is_a_pipe_is_left_alone(tmp_path, node):
    os.mkfifo(tmp_path / f"{HOST}.100.log")
    assert node.read() == ()


def variables_under(verb, tmp_path, *words, **variables):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)} | variables
    flags = ["--no-ui"] if verb == "run" else []
    done = nvtop_py(
        verb, *flags, "--nccl-log", "--", sys.executable, "-c", PRINT_VARIABLES, *words, env=environment
    )
    seen = json.loads(done.stdout)
    return {name: seen[name] for name in seen if name.startswith("NCCL_DEBUG")}, done.stderr


@pytest.mark.parametrize("verb", ["run", "wrap"])
def test_the_flag_sends_the_log_to_a_private_folder_and_old_logs_go(tmp_path, verb):
    (old := tmp_path / "nvtop-py" / "nccl-logs" / "2001-01-01").mkdir(parents=True)
    variables, _ = variables_under(verb, tmp_path)
    path = Path(variables.pop("NCCL_DEBUG_FILE"))
    assert variables == {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
    assert (path.name, stat.S_IMODE(path.parent.stat().st_mode)) == ("%h.%p.log", 0o700)
    assert list(old.parent.iterdir()) == [path.parent]


def test_the_flag_leaves_the_users_own_settings_alone_and_says_so(tmp_path):
    (settings := tmp_path / "nccl.conf").write_text("NCCL_DEBUG_SUBSYS=NET\n")
    variables, said = variables_under("wrap", tmp_path, NCCL_DEBUG="WARN")
    assert variables == {"NCCL_DEBUG": "WARN"} and "NCCL_DEBUG is set in the environment" in said
    variables, said = variables_under("wrap", tmp_path, NCCL_CONF_FILE=str(settings))
    assert variables == {} and f"NCCL_DEBUG_SUBSYS is set in {settings}" in said
    variables, said = variables_under("wrap", tmp_path, "NCCL_DEBUG=WARN")
    assert variables == {} and "the command sets NCCL_DEBUG" in said
    variables, said = variables_under("wrap", tmp_path, XDG_CACHE_HOME=str(settings))
    assert variables == {} and "cannot make" in said
