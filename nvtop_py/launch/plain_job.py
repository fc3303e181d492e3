"""A job without the screen. It inherits everything: descriptors, terminal and process group."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from nvtop_py.launch.children import PASSED_ON, fork, signal_if_alive, within
from nvtop_py.launch.program import shell_status
from nvtop_py.launch.recorder_process import RecorderProcess

# `timeout`, Slurm and systemd signal one process and then the others.
_SPREAD_S = 0.1


def run_plain(exec_job: Callable[[], NoReturn], recorder: RecorderProcess) -> int:
    awaited = (*PASSED_ON, signal.SIGCHLD)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    job = fork(exec_job)
    recorder.job_started()
    witness = _GroupWitness()
    recorder.print_alerts()
    while True:
        ended, status = os.waitpid(job, os.WNOHANG)
        if ended:
            recorder.job_ended(shell_status(status))
            witness.close()
            return shell_status(status)
        arrived = signal.sigwaitinfo(awaited)
        if arrived.si_signo == signal.SIGCHLD:
            continue
        recorder.got_signal(arrived.si_signo)
        # The job must not get a signal twice: a second Ctrl-C makes mpirun skip its clean-up.
        has_it_too = witness.also_got(arrived.si_signo) or arrived.si_pid == job
        if not (has_it_too and os.getpgid(job) == os.getpgrp()):
            signal_if_alive(job, arrived.si_signo)


class _GroupWitness:
    """Tells a signal that was sent to `run` alone from one that was sent to its whole process group.

    Linux does not say whom else a signal went to, so an idle process in our group collects its copies.
    That process is a `cat`, which a `pkill nvtop-py` does not match. It inherits our blocked signals, so
    they stay pending there. Create the witness with the signals blocked.
    """

    def __init__(self) -> None:
        self._process = _start()
        self._seen = 0  # a bit for each signal that has not been asked about yet

    def also_got(self, number: int) -> bool:
        bit = 1 << (number - 1)
        if not within(_SPREAD_S, lambda: (self._seen | _pending(self._process)) & bit):
            return False
        signal.sigtimedwait([number], 0)  # we may have got it both alone and as one of the group
        # Nothing clears another process's pending signal, so a new witness takes over.
        successor = _start()
        self._seen = (self._seen | _pending(self._process)) & ~bit
        self.close()
        self._process = successor
        return True

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def _start() -> "subprocess.Popen[bytes] | None":
    with contextlib.suppress(OSError):
        nowhere = subprocess.DEVNULL
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, env={})
    return None


def _pending(process: "subprocess.Popen[bytes] | None") -> int:
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{process.pid}/status").read_bytes() if process else b""
        return int(status.partition(b"ShdPnd:")[2].split()[0], 16)
    return 0
