"""Why a process cannot be looked into, and what would allow it."""

import os

from nvtop_py.collectors.host import read_text, system_root
from nvtop_py.collectors.stacks.scheduling import is_own

GONE = "the process has ended"
SWITCHED_OFF = "stacks are switched off by --no-stacks"
NOT_ASKED = (
    "root looks into others' processes only when asked: press s, run 'nvtop-py stacks', or add --all-users"
)
OTHER_USER = "another user's process cannot be looked into: watch as that user or as root"
BUSY = "too many stacks are being taken at once: try again"
FAILED = "taking the stacks crashed or took too long: try again"
STRIPPED = "the program has no symbols: build it with -g, and do not strip it"


def ptrace_scope() -> int:
    """Yama's setting; 0 on a kernel without it."""
    return int(read_text(system_root() / "proc/sys/kernel/yama/ptrace_scope") or 0)


def yama_refusal() -> str | None:
    scope = ptrace_scope()
    if scope == 0 or (scope < 3 and os.geteuid() == 0):
        return None
    if scope == 3:
        return "Yama forbids reading any process (kernel.yama.ptrace_scope is 3): set that to 0, and reboot"
    by_run = "start the job with 'nvtop-py run', " if scope == 1 else ""
    return (
        f"Yama forbids reading other processes (kernel.yama.ptrace_scope is {scope}): {by_run}"
        "watch as root, or have that set to 0"
    )


def debugging_refusal(pid: int) -> str:
    if not is_own(pid) and os.geteuid() != 0:
        return OTHER_USER
    return (
        yama_refusal() or "a container or security policy forbids reading it (Docker: --cap-add SYS_PTRACE)"
    )
