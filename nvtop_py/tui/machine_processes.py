"""Every process of this machine, as `ps` would show it to the user of the screen.

The screen reads these itself, and only while they show. So they are in no stream, recording or scroll-back.
"""

import time

from msgspec import structs

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.live_process import account
from nvtop_py.collectors.processes.proc_files import Stat
from nvtop_py.collectors.source import Worker
from nvtop_py.core.errors import UserError
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.model.secrets import without_secrets
from nvtop_py.processes.history import ProcessUsage
from nvtop_py.processes.rows import ProcessRow

EVERY_S = 1.5  # as htop
# CPU use needs two readings, so the first list waits this long for its second.
FIRST_GAP_S = 0.1
# Reading a command line can block for as long as its process is stuck in a driver or a file system (state D).
# So it is put off while that shows, and done on a thread for which the screen waits only so long.
WAIT_S = 0.3
STUCK_S = 10.0
_UNKNOWN_USAGE = ProcessUsage(ProcessInfo(0), True, *[None] * (len(ProcessUsage.__struct_fields__) - 2))


class MachineProcesses:
    def __init__(self, users: tuple[str, ...]) -> None:
        """If any `users` are named, the others' processes are left out."""
        self._users = users
        self._reader = Worker[None, list[ProcessRow]]("processes", self._read)
        self._rows: list[ProcessRow] = []
        self._asked_s = self._read_s = float("-inf")
        self._stats: dict[int, Stat] = {}
        self._infos: dict[tuple[object, ...], ProcessInfo] = {}

    def rows(self) -> list[ProcessRow]:
        wait_s = 0.0
        if not self._reader.busy and time.monotonic() - self._asked_s >= EVERY_S:
            self._asked_s, wait_s = time.monotonic(), WAIT_S
            self._reader.ask(None)
        self._rows = self._reader.answer(wait_s) or self._rows
        if self._reader.busy and time.monotonic() - self._asked_s > STUCK_S:
            raise UserError("Reading /proc is stuck, so only the jobs' processes show.")
        return self._rows

    def find(self, pid: int) -> ProcessInfo | None:
        return next((row.process for row in self._rows if row.process.pid == pid), None)

    def _read(self, _: None) -> list[ProcessRow]:
        if time.monotonic() - self._read_s > 10 * EVERY_S:
            self._read_s, self._stats = time.monotonic(), proc_files.read_all_stats()
            time.sleep(FIRST_GAP_S)
        before_s, before, infos = self._read_s, self._stats, self._infos
        self._read_s, self._stats, self._infos = time.monotonic(), proc_files.read_all_stats(), {}
        uptime_s, rows = time.clock_gettime(time.CLOCK_BOOTTIME), []
        for pid, stat in self._stats.items():
            earlier = before.get(pid)
            used_ms = stat.cpu_ms - (
                earlier.cpu_ms if earlier and earlier.start_ticks == stat.start_ticks else 0
            )
            # The kernel has hundreds of threads, and only one that is at work explains anything.
            idle_in_kernel = not (stat.has_memory or used_ms or stat.state == "Z")
            if idle_in_kernel or (status := proc_files.read_status(pid)) is None:
                continue
            user, parent = account(status.uid)[0], self._stats.get(stat.parent)
            if self._users and user not in self._users:
                continue
            key = pid, stat.start_ticks, stat.image, stat.parent, user
            if (info := infos.get(key)) is None:
                command = () if stat.state == "D" else without_secrets(proc_files.read_command(pid))
                ancestors = ((stat.parent, parent.name),) if parent else ()
                info = ProcessInfo(
                    pid,
                    stat.start_ticks,
                    user=user,
                    command=command or (f"[{stat.name}]",),
                    ancestors=ancestors,
                )
            if stat.state != "D" or key in infos:
                self._infos[key] = info
            usage = _usage(info, stat, status, used_ms / (self._read_s - before_s) / 10)
            age_s = uptime_s - stat.start_ticks / proc_files.TICKS_PER_S
            rows.append(ProcessRow(info, usage, age_s=age_s, followed=False))
        return rows


def _usage(info: ProcessInfo, stat: Stat, status: proc_files.ProcStatus, cpu_pct: float) -> ProcessUsage:
    _, resident, peak, *_ = (None if amount < 0 else amount for amount in status.usage)
    return structs.replace(
        _UNKNOWN_USAGE,
        process=info,
        cpu_pct=cpu_pct,
        cpu_s=stat.cpu_ms / 1000,
        threads=stat.threads,
        resident_bytes=resident,
        peak_resident_bytes=peak,
        state=stat.state,
    )
