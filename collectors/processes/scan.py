"""Finds the processes that have job variables or a communication library, reading little of /proc."""

from nvtop_py.collectors.processes import proc_files

_JOB_MARKERS = (b"RANK=", b"PMI_ID=", b"PALS_RANKID=", b"SLURM_PROCID=", b"NVTOP_PY_RUN=")
# Between fork and exec a process still has its parent's environment, so a new one is checked again.
_CHECKS_OF_NEW = 3
# An old process can exec into a rank as well. This many are checked again with each set of tables.
_OLD_PER_TABLES = 20
# Listing /proc takes 2.5 µs a process. On a busy machine it is cheaper to try up to this many new pids.
_MAX_PROBED_PIDS = 100
# A container may fake the newest pid, so /proc is listed anyway: at every set of tables on a small machine.
_LISTED_PER_TABLES = 300
_COMMUNICATION = frozenset(("mpi", "nccl", "c10d", "nvshmem"))
# Loading one of those takes more CPU time than this, and a CPU clock is read in a tenth of a file's time.
_LOADING_MS = 30


class ProcessScan:
    def __init__(self) -> None:
        self._listed: set[int] = set()
        self._kernel_threads: set[int] = set()  # most of a large node's pids
        self._listing_credit = 0
        self._checks_left: dict[int, int] = {}
        self._recheck_queue: list[int] = []
        self._newest = 0
        self._inspected: dict[int, tuple[int, int]] = {}  # the CPU time and the size of the libraries then

    def communicators(self) -> list[int]:
        """Gives the processes that have loaded a communication library since they were last looked at."""
        found = []
        self._inspected = {pid: seen for pid, seen in self._inspected.items() if pid in self._listed}
        for pid in self._listed - self._kernel_threads:
            cpu_ms = proc_files.read_cpu_ms(pid) or 0
            before_ms, before_kib = self._inspected.get(pid, (0, 0))
            if abs(cpu_ms - before_ms) >= _LOADING_MS:
                status = proc_files.read_status(pid)
                self._inspected[pid] = cpu_ms, (kib := status.library_kib if status else 0)
                if kib != before_kib and _COMMUNICATION.intersection(proc_files.read_libraries(pid) or ()):
                    found.append(pid)
        return found

    def candidates(self, thorough: bool) -> list[int]:
        """Returns the new or changed processes that may be ranks. Later calls may repeat some."""
        before, self._newest = self._newest, _newest_pid()
        self._listing_credit += _LISTED_PER_TABLES * thorough
        if (
            before
            and 0 <= self._newest - before <= _MAX_PROBED_PIDS
            and self._listing_credit < len(self._listed)
        ):
            due = {pid for pid in range(before + 1, self._newest + 1) if _is_process(pid)}
            self._checks_left.update(dict.fromkeys(due, _CHECKS_OF_NEW))
            self._listed |= due
            self._kernel_threads -= due  # one that has ended may have left its pid to a process
        else:
            listed = set(proc_files.list_pids())
            due = listed - self._listed
            self._kernel_threads &= listed
            if len(due) > _MAX_PROBED_PIDS:  # as at the start; a few new ones are not worth the list
                self._kernel_threads = _kernel_threads()
            self._checks_left.update(
                dict.fromkeys(due if self._listed else sorted(due)[-50:], _CHECKS_OF_NEW)
            )
            self._listed, self._listing_credit = listed, 0
        if thorough:
            self._recheck_queue = self._recheck_queue or list(self._listed - self._kernel_threads)
            due.update(self._recheck_queue[-_OLD_PER_TABLES:])
            del self._recheck_queue[-_OLD_PER_TABLES:]
        due.update(self._checks_left)
        self._checks_left = {pid: left - 1 for pid, left in self._checks_left.items() if left > 1}
        return [pid for pid in due - self._kernel_threads if _has_job_variables(pid)]


def _newest_pid() -> int:
    """0 if the kernel does not say."""
    last = (proc_files.read(".", "loadavg") or b"").rpartition(b" ")[2].strip()
    return int(last) if last.isdigit() else 0


def _kernel_threads() -> set[int]:
    """They are the children of pid 2, which in a container is an ordinary process."""
    stat = proc_files.read_stat(2, even_if_ended=True)
    children = proc_files.read(2, "task/2/children") if stat and stat.name == "kthreadd" else None
    return set(map(int, (children or b"").split()))


def _is_process(pid: int) -> bool:
    """Threads take pids too, and /proc answers for them though it does not list them."""
    return b"\nTgid:\t%d\n" % pid in (proc_files.read(pid, "status", 512) or b"")


def _has_job_variables(pid: int) -> bool:
    environment = proc_files.read(pid, "environ")
    return environment is not None and any(marker in environment for marker in _JOB_MARKERS)
