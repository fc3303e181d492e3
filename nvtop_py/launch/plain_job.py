"""A job without the screen. It inherits everything: descriptors, terminal and process group."""

import os
import signal
from collections.abc import Callable
from typing import NoReturn

from nvtop_py.launch.children import PASSED_ON, fork, signal_if_alive
from nvtop_py.launch.program import shell_status
from nvtop_py.launch.recorder_process import RecorderProcess

_SI_KERNEL = 0x80


def run_plain(exec_job: Callable[[], NoReturn], recorder: RecorderProcess) -> int:
    awaited = (*PASSED_ON, signal.SIGCHLD)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    job = fork(exec_job)
    recorder.job_started()
    recorder.print_alerts()
    while True:
        ended, status = os.waitpid(job, os.WNOHANG)
        if ended:
            recorder.job_ended(shell_status(status))
            return shell_status(status)
        arrived = signal.sigwaitinfo(awaited)
        if arrived.si_signo == signal.SIGCHLD:
            continue
        recorder.got_signal(arrived.si_signo)
        if not _job_has_it_too(arrived, job):
            signal_if_alive(job, arrived.si_signo)


def _job_has_it_too(arrived: signal.struct_siginfo, job: int) -> bool:
    """The terminal signals our whole group, and a second Ctrl-C makes mpirun skip its clean-up."""
    # A hang-up is the exception: it goes to the leader of the session alone.
    if arrived.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid():
        return False
    to_group = arrived.si_code == _SI_KERNEL and arrived.si_signo != signal.SIGALRM
    return (to_group or arrived.si_pid == job) and os.getpgid(job) == os.getpgrp()
