"""dying_attacher.py PID LIBRARY...: injects each library from a child that is killed at a random moment.

Prints how many of the children died.
"""

import os
import random
import signal
import sys
import time

import elftools.elf.elffile  # noqa: F401  (once, and not in every child)

from nvtop_py.collectors.attach import inject

PTRACE_CALLS = 7


def attach_and_die(pid, library, chance):
    """A timer's SIGALRM ends us as SIGKILL does, also in the middle of a system call."""
    calls_left = chance.randrange(PTRACE_CALLS + 3)
    delay_s = chance.choice([1e-6, chance.uniform(1e-6, 2e-4)])
    ptrace = inject.ptrace

    def ptrace_then_die(request, *arguments, **named):
        nonlocal calls_left
        if calls_left == 0:
            signal.setitimer(signal.ITIMER_REAL, delay_s)
        calls_left -= 1
        ptrace(request, *arguments, **named)
        if chance.random() < 0.2:
            time.sleep(0.002)  # time for a signal to reach the thread at this step

    inject.ptrace = ptrace_then_die
    inject.inject(pid, library)


died = 0
for seed, library in enumerate(sys.argv[2:]):
    if not (child := os.fork()):
        attach_and_die(int(sys.argv[1]), library, random.Random(seed))
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGALRM)
    died += status != 0
print(died)
