"""Whether each main thread is on a core, queued for one or asleep, and what holds it up."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from nvtop_py.collectors.host import cgroup_folders, read_text
from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.proc_files import Stat
from nvtop_py.collectors.stacks.system_calls import sleeping_call
from nvtop_py.model.stacks import BUSY_THREAD_SHARE, Scheduling

# A reason is looked for only when a thread loses this share of its time to it.
MIN_SHARE = 0.1
MAX_RIVALS = 3
# Finding rivals reads a file for every process of the machine.
RIVALS_EVERY_S = 4.0
# A process that has idled for this long is told of at once, and so is its waking.
IDLE_S = 3.0


def scheduled_us(pid: int) -> tuple[int, int] | None:
    """Returns the main thread's time on a core, and in the queue for one."""
    words = (proc_files.read(pid, "schedstat", 128) or b"").split()
    return (int(words[0]) // 1000, int(words[1]) // 1000) if len(words) == 3 and words[0] != b"0" else None


def is_own(pid: int) -> bool:
    """By its real user: /proc shows a process that forbids debugging as root's."""
    status = proc_files.read_status(pid)
    return status is not None and status.uid == os.getuid()


def _times_throttled(pid: int) -> int:
    folders = cgroup_folders(proc_files.read(pid, "cgroup") or b"", "cpu")
    texts = (read_text(folder / "cpu.stat") for folder in folders)
    return sum(int(text.partition("nr_throttled ")[2].partition("\n")[0] or 0) for text in texts)


def _monitor_ms(pids: Sequence[int]) -> int:
    """Gives the CPU time of the collector, of the children that it has waited for, and of those pids."""
    return round(1000 * sum(os.times()[:4])) + sum(proc_files.read_cpu_ms(pid) or 0 for pid in pids)


class SchedulingReader:
    def __init__(self, name_files: bool) -> None:
        self._name_files = name_files
        self._rows: dict[int, Scheduling] = {}
        self._read_s = 0.0
        self._throttled: dict[int, int] = {}
        self._tasks: dict[int, Stat] = {}
        self._busy: list[tuple[int, Stat]] = []  # the busiest first
        self._tasks_s = 0.0
        self._used: dict[int, tuple[int, float]] = {}  # each process's CPU time, and when it last used much
        self._used_s = 0.0
        self._idle: dict[int, float] = {}
        self._monitor_ms = 0
        # The parent may also be sshd, or the user's own program.
        program = " ".join(proc_files.read_command(os.getppid())[:4])
        self._viewers = [os.getppid()] if re.search(r"(-m nvtop_py|bin/nvtop-py)( |$)", program) else []

    def note_idleness(self, pids: Sequence[int], mono_s: float) -> bool:
        """Call it with every tick. Returns whether a process has just fallen idle or woken up."""
        min_ms, self._used_s = 1000 * BUSY_THREAD_SHARE * max(mono_s - self._used_s, 1), mono_s
        earlier, self._used = self._used, {}
        for pid in pids:
            cpu_ms = proc_files.read_cpu_ms(pid) or 0
            before_ms, busy_s = earlier.get(pid, (cpu_ms, mono_s))
            self._used[pid] = cpu_ms, mono_s if cpu_ms - before_ms >= min_ms else busy_s
        idle = {pid: round(at_s, 3) for pid, (_, at_s) in self._used.items() if mono_s - at_s >= IDLE_S}
        changed, self._idle = idle != self._idle, idle
        return changed

    def read(self, pids: Sequence[int], mono_s: float, helpers: Sequence[int] = ()) -> tuple[Scheduling, ...]:
        """`helpers` are the pids of the collector's children that are still running."""
        min_us = MIN_SHARE * (span_us := (mono_s - self._read_s) * 1e6)
        earlier, self._rows, self._read_s = self._rows, {}, mono_s
        throttled, self._throttled = self._throttled, {}
        read_us = {pid: times_us for pid in pids if (times_us := scheduled_us(pid))}
        samplers = (proc_files.read(pid, f"task/{pid}/children") or b"" for pid in helpers)
        own = [*self._viewers, *helpers, *map(int, b" ".join(samplers).split())]
        # A sampler's time is missing from its own end to its helper's.
        before_ms, self._monitor_ms = self._monitor_ms, max(_monitor_ms(own), self._monitor_ms)
        all_queued_us = sum(read_us[pid][1] - earlier[pid].queued_us for pid in read_us.keys() & earlier)
        by_monitor = min(1000 * (self._monitor_ms - before_ms) / max(all_queued_us, 1), 1)
        for pid, times_us in read_us.items():
            row = Scheduling(
                pid, *times_us, 1000 * (proc_files.read_cpu_ms(pid) or 0), idle_since_s=self._idle.get(pid)
            )
            if before := earlier.get(pid):
                queued_us = row.queued_us - before.queued_us
                row = replace(row, by_monitor_us=before.by_monitor_us + round(by_monitor * max(queued_us, 0)))
                if span_us - queued_us - (row.on_core_us - before.on_core_us) >= min_us:
                    row = self._with_call(row, before)
                if queued_us * (1 - by_monitor) >= min_us:
                    count = self._throttled[pid] = _times_throttled(pid)
                    limited = count > throttled.get(pid, count)
                    row = replace(row, behind=self._rivals(pid, mono_s, own), throttled=limited)
            self._rows[pid] = row
        return tuple(self._rows.values())

    def _with_call(self, row: Scheduling, before: Scheduling) -> Scheduling:
        """A thread that sleeps only part of the time may be awake just now, so the last call seen stays."""
        if self._name_files and is_own(row.pid):
            with suppress(OSError):
                if call := sleeping_call(row.pid):
                    return replace(row, call=call.name, file=call.file)
        return replace(row, call=before.call, file=before.file)

    def _rivals(self, pid: int, mono_s: float, monitor: Sequence[int]) -> tuple[str, ...]:
        if (span_s := mono_s - self._tasks_s) >= RIVALS_EVERY_S:
            before, self._tasks, self._tasks_s = self._tasks, proc_files.read_all_stats(), mono_s
            used_ms = {n: task.cpu_ms - before[n].cpu_ms for n, task in self._tasks.items() if n in before}
            busy = (n for n in used_ms if used_ms[n] >= MIN_SHARE * span_s * 1000)
            self._busy = [(n, self._tasks[n]) for n in sorted(busy, key=lambda n: -used_ms[n])]
        own = self._tasks.get(pid)
        passed = {pid, os.getpid(), *monitor}
        rivals = [(n, task) for n, task in self._busy if own and n not in passed and task.core == own.core]
        return tuple(f"{task.name} (pid {n})" for n, task in rivals[:MAX_RIVALS])
