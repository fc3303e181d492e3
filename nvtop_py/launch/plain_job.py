"""A job without the screen. It inherits everything: descriptors, terminal and process group."""

import os
import signal
from collections.abc import Callable
from typing import NoReturn

from nvtop_py.launch.children import PASSED_ON, fork, signal_if_alive
from nvtop_py.launch.group_witness import GroupWitness
from nvtop_py.launch.program import shell_status
from nvtop_py.launch.recorder_process import RecorderProcess


def run_plain(exec_job: Callable[[], NoReturn], recorder: RecorderProcess) -> int:
    awaited = (*PASSED_ON, signal.SIGCHLD)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    job = fork(exec_job)
    recorder.job_started()
    witness = GroupWitness()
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
