"""The process behind `wrap --record DIR`: this node's collector, for as long as any rank lives."""

import contextlib
import itertools
import math
import os
import queue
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
from nvtop_py.collectors.processes.live_process import account
from nvtop_py.collectors.processes.proc_files import read_stat
from nvtop_py.collectors.sources import build_collector
from nvtop_py.core.polling import readable
from nvtop_py.core.wording import plural
from nvtop_py.launch.children import say
from nvtop_py.model.messages import Event, Hello, Layout, Message
from nvtop_py.model.requests import Request, encode_request
from nvtop_py.recording.file import SUFFIX, RecordingFile
from nvtop_py.recording.recorder import FileRecorder
from nvtop_py.transport.stream import Arrival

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
    """Returns promptly, since a scheduler kills what is left of a step soon after its last task."""
    try:
        process = os.pidfd_open(pid)
    except (OSError, AttributeError):  # it is gone, or Linux is older than 5.3
        while read_stat(pid):
            time.sleep(0.1)
    else:
        readable([process])
        os.close(process)


def _outlive_ranks(listener: socket.socket, first: int, to_collector: socket.socket) -> None:
    _await_exit(first)
    while ranks := _new_ranks(listener):
        for pid in ranks:
            _await_exit(pid)
    listener.close()
    signal.alarm(LAST_SAMPLE_TIMEOUT_S)  # a file system that hangs must not keep this process on the node
    to_collector.shutdown(socket.SHUT_WR)


class _OwnCollector:
    """The stream of the collector in this process, for a watch on another thread."""

    now_s = staticmethod(time.monotonic)

    def __init__(self, host: str, to_collector: socket.socket) -> None:
        self.expected = [host]
        self.ticks: queue.SimpleQueue[list[Arrival]] = queue.SimpleQueue()
        self._to_collector = to_collector

    def poll(self, timeout_s: float) -> list[Arrival]:
        return self.ticks.get()

    def request(self, node: str, request: Request) -> bool:
        with contextlib.suppress(OSError):  # the last rank has just ended
            self._to_collector.sendall(encode_request(request))
        return True


def _ask_for_stacks(stream: _OwnCollector, run: str) -> None:
    """Runs on a thread of its own, so that neither its imports nor a fault can hold up the recording."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or numpy starts a thread on each of the job's cores
    from nvtop_py.session.watch import Watch, WatchSettings

    Watch(stream, WatchSettings(run=run)).run_to(math.inf)


def _new_file(folder: Path, host: str) -> RecordingFile:
    """A later step of the same job gets the next free name."""
    for number in itertools.count(1):
        path = folder / f"{host.replace('/', '_')}{f'.{number}' if number > 1 else ''}{SUFFIX}"
        if not os.path.lexists(path):
            break
    return RecordingFile(str(path))


def record_node(folder: Path, first_rank: int, run: str, stacks: bool) -> None:
    listener = socket.socket(fileno=0)
    listener.setblocking(False)
    lifeline, to_collector = socket.socketpair()
    threading.Thread(target=_outlive_ranks, args=(listener, first_rank, to_collector), daemon=True).start()
    make_probe_folder()
    collector = build_collector(Options(stacks=stacks))
    host = collector.hello.host
    file = _new_file(folder, host)
    recorder = FileRecorder(file, time.time() - time.monotonic())
    said: set[str] = set()
    stream = _OwnCollector(host, to_collector)
    requester = threading.Thread(target=_ask_for_stacks, args=(stream, run), daemon=True)
    if stacks:
        requester.start()

    def send(messages: list[Message]) -> None:
        if isinstance(messages[0], Hello):
            messages.insert(2, Event("start", time.time(), run=run, user=account(os.getuid())[0]))
        arrivals = [Arrival(host, message, time.monotonic()) for message in messages]
        gaps = [gap.text for _, gap, _ in recorder.keep(arrivals) if isinstance(gap, Event)]
        if requester.is_alive():
            stream.ticks.put(arrivals)
        for remark in {file.problem, *gaps, *(_unseen_gpus(host, message) for message in messages)} - said:
            if remark:
                said.add(remark)
                say(remark)

    run_collector(collector, send, lifeline.fileno(), finished=lambda: file.problem is not None)
    recorder.close()
    file.close()
    if file.problem:
        signal.alarm(0)
        while lifeline.recv(4096):  # or each rank still to come would start a recorder of its own
            pass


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
