"""The process behind `wrap --record DIR`: this node's collector, for as long as any rank lives."""

import contextlib
import itertools
import os
import select
import signal
import socket
import struct
import threading
import time
from pathlib import Path

from nvtop_py.collectors.gpu.presence import present_gpus
from nvtop_py.collectors.loop import run_collector
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.probes import make_probe_folder
from nvtop_py.collectors.processes.proc_files import read_stat
from nvtop_py.collectors.sources import build_collector
from nvtop_py.launch.children import say
from nvtop_py.model.messages import Event, Hello, Layout, Message
from nvtop_py.recording.file import SUFFIX, RecordingFile
from nvtop_py.recording.recorder import Recorder
from nvtop_py.transport.stream import Arrival
from nvtop_py.wording import plural

LAST_SAMPLE_TIMEOUT_S = 15
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid


def _new_ranks(listener: socket.socket) -> set[int]:
    pids = set()
    with contextlib.suppress(BlockingIOError):
        while True:
            with listener.accept()[0] as rank:
                peer = rank.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, uid, _ = _CREDENTIALS.unpack(peer)
            pids |= {pid} if uid == os.getuid() else set()
    return pids


def _await_exit(pid: int) -> None:
    """Promptly, since a scheduler kills what is left of a step soon after its last task."""
    try:
        process = os.pidfd_open(pid)
    except (OSError, AttributeError):  # it is gone, or Linux is older than 5.3
        while read_stat(pid):
            time.sleep(0.1)
    else:
        select.select([process], [], [])
        os.close(process)


def _outlive_ranks(listener: socket.socket, first: int, lifeline: int) -> None:
    _await_exit(first)
    while ranks := _new_ranks(listener):
        for pid in ranks:
            _await_exit(pid)
    listener.close()
    signal.alarm(LAST_SAMPLE_TIMEOUT_S)  # a file system that hangs must not keep this process on the node
    os.close(lifeline)


def _new_file(folder: Path, host: str) -> RecordingFile:
    """A later step of the same job gets the next free name."""
    for number in itertools.count(1):
        path = folder / f"{host.replace('/', '_')}{f'.{number}' if number > 1 else ''}{SUFFIX}"
        if not os.path.lexists(path):
            break
    return RecordingFile(str(path))


def record_node(folder: Path, first_rank: int, run: str) -> None:
    listener = socket.socket(fileno=0)
    listener.setblocking(False)
    lifeline, held = os.pipe()
    threading.Thread(target=_outlive_ranks, args=(listener, first_rank, held), daemon=True).start()
    make_probe_folder()
    collector = build_collector(Options())
    host = collector.hello.host
    file = _new_file(folder, host)
    recorder = Recorder(file, time.time() - time.monotonic())
    said: set[str] = set()

    def send(messages: list[Message]) -> None:
        if isinstance(messages[0], Hello):
            messages.insert(2, Event("start", time.time(), run=run))
        recorder.write([Arrival(host, message, time.monotonic()) for message in messages])
        for remark in {file.problem, *(_unseen_gpus(host, message) for message in messages)} - said:
            if remark:
                said.add(remark)
                say(remark)

    run_collector(collector, send, lifeline, finished=lambda: file.problem is not None)
    recorder.close()
    file.close()
    if file.problem:
        signal.alarm(0)
        os.read(lifeline, 1)  # or each rank still to come would start a recorder of its own


def _unseen_gpus(host: str, message: Message) -> str | None:
    if not (isinstance(message, Layout) and (layout := message.gpus)):
        return None
    if layout.broken:
        return f"{host}: recording no GPUs: {layout.note}"
    if not layout.hidden:
        return None
    addresses = [gpu.pci for gpu in present_gpus() if gpu.access == "hidden"]
    unseen = f" ({', '.join(addresses)})" if addresses else ""
    return (
        f"{host}: the first rank's cgroup or container hides {plural(layout.hidden, 'GPU')} from the"
        f" recorder{unseen}; with Slurm, use --gpus-per-node or --gpu-bind=none"
    )
