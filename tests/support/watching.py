"""A live stream and the cluster that it feeds, driven until something has happened."""

import argparse
import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest

from nvtop_py.cli.options import add_node_arguments, collector_options, node_choice
from nvtop_py.model.messages import Sample
from nvtop_py.model.requests import SampleNow
from nvtop_py.session import Session
from nvtop_py.transport.nodes import open_stream

NVTOP_PY = [sys.executable, "-m", "nvtop_py"]


def parsed(*flags, **settings):
    parser = argparse.ArgumentParser()
    add_node_arguments(parser)
    args = parser.parse_args(flags, argparse.Namespace(**settings))
    return node_choice(args), collector_options(args)


def program(name):
    """The path of a system program; the test skips without it."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin") or pytest.skip(f"needs {name}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "it never happened"
        time.sleep(0.05)
    return result


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def collectors_below(pid=None):
    """The collector processes among the descendants of a process, by default this one."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            words = child.cmdline()
            if "collect" in words and "python" in words[0]:
                found.append(child)
    return found


def status_json(*flags, inside=(), **run):
    done = subprocess.run(
        [*inside, *NVTOP_PY, "status", "--json", *flags], capture_output=True, text=True, **run
    )
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


class Watching:
    """Takes the flags that choose nodes, or a stream. Use it in a `with`."""

    def __init__(self, *flags, stream=None, simulate="healthy"):
        self.stream = stream or open_stream(*parsed("--interval=0.2", *flags, simulate=simulate))
        self.session = Session(self.stream.expected, self.stream.now_s())
        self.arrivals = []

    @property
    def nodes(self):
        return self.session.snapshot.nodes

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stream.close()

    def take(self, arrivals):
        self.arrivals += arrivals
        self.session.ingest(arrivals, self.stream.now_s())

    def until(self, condition, timeout_s=60):
        deadline_s = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline_s, {name: (n.state, n.cause) for name, n in self.nodes.items()}
            self.take(self.stream.poll(0.05))

    def until_samples(self, *names, more=2):
        """Until the named nodes, or all, have sent some more samples."""
        wanted = {name: self.nodes[name].samples + more for name in names or self.nodes}
        self.until(lambda: all(self.nodes[name].samples >= count for name, count in wanted.items()))

    def problem_of(self, name):
        self.until(lambda: self.nodes[name].problem)
        return self.nodes[name].problem

    def events(self, name, kind):
        return [a for a in self.arrivals if a.node == name and getattr(a.message, "kind", None) == kind]


def end_family(process):
    """Open MPI's launcher now and then ignores SIGTERM while a rank is in Finalize."""
    family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=10)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.kill()
    process.wait()


def samples_after_a_request(watching, node):
    """How many samples each node has sent once `node` has answered. The interval must be long."""

    def counts():
        return Counter(a.node for a in watching.arrivals if isinstance(a.message, Sample))

    watching.until(lambda: all(counts()[name] == 2 for name in watching.stream.expected))
    assert watching.stream.request(node, SampleNow())
    watching.until(lambda: counts()[node] == 3)
    watching.take(watching.stream.poll(0.5))
    return counts()
