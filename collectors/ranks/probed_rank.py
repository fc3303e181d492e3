"""The state, times and current call of one rank that has the MPI probe."""

import os
import time

from msgspec.structs import replace

from nvtop_py.collectors.probe_files import ProbeFile
from nvtop_py.collectors.ranks.exit_watcher import ExitWatcher
from nvtop_py.collectors.ranks.mpi_file import BY_SIZE, IO, MATCHED, POLLED, CurrentCall, MpiFile
from nvtop_py.collectors.ranks.steps import StepCounter
from nvtop_py.collectors.stacks.scheduling import scheduled_us
from nvtop_py.model import UNKNOWN
from nvtop_py.model.ranks import DIED, EXITED, FINALIZED, RUNNING, RankInfo

# A rank whose last poll failed this recently counts as still polling: it may just be off its core.
STILL_POLLING_NS = 100_000_000
# A call of a second thread that lasts this long may be a listener's, which waits by design.
LONG_CALL_US = 1_000_000
# The share of the time that a main thread must spend on a core, or queued for one, to count as working.
WORKING_SHARE = 0.02
SECOND_MPI = "a second MPI library is loaded, and its calls are not counted"


class ProbedRank:
    def __init__(self, file: ProbeFile) -> None:
        self.file = MpiFile(file)
        self.state = RUNNING
        self.info = RankInfo(
            rank=self.file.rank,
            size=self.file.size,
            pid=file.pid,
            start_ticks=file.start_ticks,
            program=file.program,
            source="probe",
            run=file.run,
            joined_s=round(self.file.facts.joined_ns / 1e9, 4),
            threaded=bool(self.file.facts.threaded),
            user=file.user,
        )
        self.elapsed_us = 0
        self.mpi_us = 0
        self.unfinished_us = 0  # in the calls in progress, if they can wait
        self.in_progress: list[tuple[int, int]] = []  # functions, and the time in them that no cell holds yet
        self.call: CurrentCall | None = None
        self.call_age_us = 0
        self._listeners_us: list[int] = []  # the ages of the long calls of threads other than the first
        self._awake_us = 0
        self._now_ns = 0
        self._all_threads_us = 0
        self._steps = StepCounter(self.file) if self.file.rank == 0 else None
        self.steps: tuple[int, ...] = ()  # a STEPS row without its index
        self.iterations: tuple[int, ...] = ()  # another

    @property
    def ended(self) -> bool:
        return self.state in (EXITED, DIED)

    def read(self) -> None:
        file, alive = self.file, self.file.file.alive
        now_ns = time.monotonic_ns()
        file.refresh()
        facts = file.facts
        if alive:
            self.state = FINALIZED if facts.finalized else RUNNING
        else:
            self.state = EXITED if facts.finalized else DIED
            # A killed process writes no end time. It lived at least until our last read and its last call.
            last_call_ns = max(self._ns(thread.counted_to) for thread in file.threads)
            now_ns = max(facts.ended_ns or self._now_ns, last_call_ns)
        self._now_ns = now_ns
        self._read_calls()
        note = SECOND_MPI if facts.has_second_mpi else None
        self.info = replace(self.info, listens=bool(self._listeners_us), note=note)
        if self._steps:
            self.steps, self.iterations = self._steps.read(now_ns / 1e9)
        elapsed_us = max((now_ns - facts.started_ns) // 1000, self.elapsed_us)
        all_threads_us = self.file.us(sum(file.ticks)) + sum(us for _, us in self.in_progress)
        # Threads that are inside MPI together add up, but not to more than the time that passed.
        max_us = elapsed_us - (self.elapsed_us - self.mpi_us if facts.threads_used > 1 else 0)
        gained_us, span_us = all_threads_us - self._all_threads_us, elapsed_us - self.elapsed_us
        if self.info.listens and self._main_thread_works(span_us):
            gained_us = max(gained_us - sum(min(age_us, span_us) for age_us in self._listeners_us), 0)
            self.unfinished_us = max(self.unfinished_us - sum(self._listeners_us), 0)
        self.mpi_us = max(min(self.mpi_us + gained_us, max_us), 0)
        self.elapsed_us, self._all_threads_us = elapsed_us, all_threads_us

    def read_ending(self, exits: ExitWatcher, wall_offset_s: float) -> None:
        """The kernel may have the time and the status only a tick after the rank's file shows its end."""
        mono_s, status = exits.ending(self.file.file.name)
        facts = self.file.facts
        signal = os.WTERMSIG(status) if status is not None and os.WIFSIGNALED(status) else None
        exit_code = None if status is None or signal else os.WEXITSTATUS(status)
        abort_code = None
        # The launcher kills all ranks at an abort, and the one that called it need not go first.
        if facts.aborted_ns > 0 and -(2**31) <= facts.abort_code < 2**31:
            mono_s, abort_code = facts.aborted_ns / 1e9, facts.abort_code
        ended_wall_s = None if mono_s is None else round(mono_s + wall_offset_s, 6)
        self.info = replace(
            self.info, ended_wall_s=ended_wall_s, signal=signal, exit_code=exit_code, abort_code=abort_code
        )

    def _main_thread_works(self, span_us: int) -> bool:
        """A rank loses no time to a listener's wait while its main thread goes on."""
        before_us, self._awake_us = self._awake_us, sum(scheduled_us(self.file.file.pid) or ())
        return self._awake_us - before_us >= WORKING_SHARE * span_us

    def _read_calls(self) -> None:
        """The rank's call is a long one of the thread that started MPI, or else the oldest of any thread."""
        self.unfinished_us = self.call_age_us = 0
        self.call, self.in_progress = None, []
        self._listeners_us, main_waits = [], False
        for thread, call in enumerate(self.file.threads):
            if not 0 <= call.function < len(self.file.names):
                continue
            uncounted_ns = max(self._now_ns - self._ns(call.counted_to), 0)
            if call.method != POLLED:
                self.in_progress.append((call.function, uncounted_ns // 1000))
                self.unfinished_us += uncounted_ns // 1000 if call.method in (BY_SIZE, MATCHED) else 0
            elif uncounted_ns > STILL_POLLING_NS:
                continue
            age_us = max(self._now_ns - self._ns(call.since), 0) // 1000
            if self.ended or main_waits:
                continue
            if age_us >= self.call_age_us:
                self.call, self.call_age_us = call, age_us
            if age_us >= LONG_CALL_US:
                main_waits = thread == 0
                self._listeners_us += [age_us] if thread else []

    def _ns(self, ticks: int) -> int:
        return self.file.facts.zero_ns + int(ticks * self.file.ns_per_tick)

    def function_totals(self) -> dict[str, tuple[int, int, int]]:
        """Calls, microseconds and bytes, with the call in progress, or the one that the rank died in."""
        file = self.file
        functions = [kind.function for kind in file.kinds]
        cells = zip(functions, file.calls, map(file.us, file.ticks), file.moved_bytes(), strict=True)
        totals: dict[str, tuple[int, int, int]] = {}
        for function, calls, us, moved in (*cells, *((called, 1, us, 0) for called, us in self.in_progress)):
            before = totals.get(file.names[function], (0, 0, 0))
            all_moved = UNKNOWN if UNKNOWN in (before[2], moved) else before[2] + moved
            totals[file.names[function]] = before[0] + calls, before[1] + us, all_moved
        return totals

    def io_us(self) -> int:
        cells = zip(self.file.kinds, self.file.ticks, strict=True)
        return self.file.us(sum(ticks for kind, ticks in cells if kind.method == IO))

    def at_exit(self) -> list[int]:
        """Returns the last columns of USAGE."""
        facts = self.file.facts
        peaks = (facts.peak_resident_bytes, facts.peak_virtual_bytes, facts.threads)
        return [max(value, UNKNOWN) for value in (*peaks, facts.read_bytes, facts.written_bytes)]
