"""A process that takes over passing the job's output on, when the one that did so ends or is killed."""

import contextlib
import fcntl
import os
from collections.abc import Callable
from typing import NoReturn

from nvtop_py.core.polling import readable
from nvtop_py.launch.children import fork, unblock_signals
from nvtop_py.launch.program import exec_program
from nvtop_py.transport.forked import close_all_but, set_process_name


def start_standby(
    source: int, target: int, *others: int, first: Callable[[], object] = lambda: None
) -> tuple[int, int]:
    """Returns its pid and a descriptor. Once that is closed, it calls `first` and copies as `cat` does.

    It holds `source` open all along, so the job gets no SIGPIPE or hang-up in between. `first` may use
    the descriptors in `others`.
    """
    lifeline, held = os.pipe()

    def stand_by() -> NoReturn:
        os.setsid()
        set_process_name("job-output")
        close_all_but({source, target, lifeline, *others})
        readable([lifeline])
        with contextlib.suppress(OSError):
            first()
        os.set_blocking(source, True)
        streams = (source, target, os.open(os.devnull, os.O_WRONLY))
        above_standard = [fcntl.fcntl(stream, fcntl.F_DUPFD_CLOEXEC, 3) for stream in streams]
        for standard, descriptor in enumerate(above_standard):
            os.dup2(descriptor, standard)
        unblock_signals()
        exec_program(["cat"], {})

    try:
        return fork(stand_by), held
    finally:
        os.close(lifeline)
