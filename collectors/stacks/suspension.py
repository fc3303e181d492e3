"""Notices when a process, or the collector, stands still by a signal, a freezer or a paused machine."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from nvtop_py.collectors.host import read_text, system_root
from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.confinement import parse_cgroups
from nvtop_py.model.stacks import WHOLE_NODE, SuspendedBy, Suspension

# A tick that comes this much too late means that the collector stood still, and perhaps the job with it.
LATE_S = 2.0
# A process that has used the CPU since the last tick is taken to run, if that was less than this long ago.
UNNOTICED_S = 1.5
# A signal wakes a sleeper, which shows on its CPU clock. The freezer of cgroup version 1 does not.
RECHECK_S = 5.0
MAX_KEPT = 8  # for each process


class _Seen(NamedTuple):
    cpu_ns: int
    running_s: float  # it was not suspended before this time
    checked: bool  # its state has been read since it last used the CPU


class SuspensionReader:
    """It must be read after the probes, so that it covers a stop in the middle of a tick as well."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._read_s = 0.0
        self._seen: dict[int, _Seen] = {}
        self._by_pid: dict[int, list[Suspension]] = {}

    def read(self, pids: Iterable[int], now_s: float) -> tuple[Suspension, ...]:
        before_s, self._read_s = self._read_s, now_s
        if before_s and now_s - before_s > self._interval_s + LATE_S:
            self._add(Suspension(WHOLE_NODE, "machine", round(before_s, 3), round(now_s, 3)))
        earlier, self._seen = self._seen, {}
        frozen = cache(_is_frozen)
        for pid in pids:
            cpu_ns, before = proc_files.read_cpu_ns(pid) or 0, earlier.get(pid)
            last = self._by_pid[pid][-1] if pid in self._by_pid else None
            lasting = last if last and last.until_s is None else None
            if before and not lasting:
                if cpu_ns != before.cpu_ns and now_s - before_s < UNNOTICED_S:
                    self._seen[pid] = _Seen(cpu_ns, before_s, checked=False)
                    continue
                if cpu_ns == before.cpu_ns and before.checked and now_s - before.running_s < RECHECK_S:
                    self._seen[pid] = before
                    continue
            stat = proc_files.read_stat(pid)
            by = stat and _stopped_by(stat.state)
            if stat and not by and stat.state != "R" and frozen(proc_files.read(pid, "cgroup") or b""):
                by = "freezer"
            if by and not lasting:
                self._add(Suspension(pid, by, round(before.running_s, 3) if before else 0.0))
            elif lasting and not by:
                self._by_pid[pid][-1] = replace(lasting, until_s=round(now_s, 3))
            self._seen[pid] = _Seen(cpu_ns, now_s, checked=True)
        self._by_pid = {
            pid: own for pid, own in self._by_pid.items() if pid in self._seen or pid == WHOLE_NODE
        }
        return tuple(suspension for own in self._by_pid.values() for suspension in own)

    def _add(self, suspension: Suspension) -> None:
        own = self._by_pid.setdefault(suspension.pid, [])
        own.append(suspension)
        if len(own) > MAX_KEPT:  # counting too much can only delay a finding
            own[:2] = [replace(own[1], since_s=own[0].since_s)]


def _stopped_by(state: str) -> SuspendedBy | None:
    return "signal" if state == "T" else "debugger" if state == "t" else None


def _is_frozen(cgroup_file: bytes) -> bool:
    """A frozen process looks asleep, so only its cgroup tells. Both versions count a frozen parent too."""
    cgroups, top = parse_cgroups(proc_files.text_of(cgroup_file)), system_root() / "sys/fs/cgroup"
    if "freezer" in cgroups and "FR" in read_text(f"{top}/freezer{cgroups['freezer']}/freezer.state"):
        return True  # FROZEN or FREEZING
    unified = f"{top}/unified" if len(cgroups) > 1 else top
    return "frozen 1" in read_text(f"{unified}{cgroups.get('', '')}/cgroup.events")
