"""Waiting for real processes, finding them, and ending them."""

import contextlib
import socket
import subprocess
import time

import psutil


def eventually(condition, timeout_s=60, pause_s=0.05, explain=lambda: "it never happened"):
    """The first true result of `condition`. After the timeout, the test fails with `explain()`."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, explain()
        time.sleep(pause_s)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def gone(process):
    """Whether a `psutil.Process` has exited."""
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


def terminate_tree(process):
    """End a `Popen` and its descendants. Open MPI's launcher can ignore SIGTERM during MPI_Finalize."""
    descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=10)
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.kill()
    process.wait()
