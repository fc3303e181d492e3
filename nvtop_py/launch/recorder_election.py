"""`wrap --record DIR` in each rank: join this node's recorder, or start it.

Every rank pays for what this imports. The ranks meet at an abstract Unix socket, which leaves no file behind.
The one that binds it starts the recorder. The others connect, which tells the recorder their pids.
"""

import _socket
import errno
import os
import sys

# With these, the recorder would be probed, or taken for a rank.
_RANK_VARIABLES = (
    "OMPI_", "PMI", "MPI_", "MPIR_", "MV2_", "HYDRA_", "HYDI_", "PALS_", "SLURM_", "TORCHELASTIC_", "MASTER_",
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LD_PRELOAD", "CUDA_INJECTION64_PATH", "NVTOP_PY_RUN",
)  # fmt: skip
_MAX_RANKS = 4096


def join_node_recorder(folder: str, stacks: bool) -> None:
    """Marks the rank with NVTOP_PY_RUN in `os.environ`. Whatever goes wrong, the rank goes on."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        _join(os.path.realpath(folder), stacks)
    except OSError as error:
        if sys.stderr:
            print(f"nvtop-py: not recording to {folder!r}: {error.strerror}", file=sys.stderr, flush=True)


def _join(folder: str, stacks: bool) -> None:
    name = f"\0nvtop-py-record {os.getuid()} {os.stat(folder).st_ino} {os.uname().nodename}"[:107]
    meeting = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
    try:
        # The second rank can come between the first one's bind and its listen.
        for _ in range(200):
            try:
                meeting.bind(name)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                if (refusal := meeting.connect_ex(name)) != errno.ECONNREFUSED:
                    if not refusal:
                        _mark(meeting.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED))
                    return
                os.sched_yield()
            else:
                meeting.listen(_MAX_RANKS)
                _start(folder, meeting.fileno(), _mark(os.getpid()), stacks)
                return
    finally:
        meeting.close()


def _mark(first_rank: int) -> str:
    """The report tells these ranks from the node's other jobs by it."""
    host = os.uname().nodename[:40].encode(errors="replace").decode()  # it goes into JSON
    return os.environ.setdefault("NVTOP_PY_RUN", f"wrap-{host}-{first_rank}")


def _start(folder: str, listener: int, run: str, stacks: bool) -> None:
    rank = os.getpid()
    if child := os.fork():
        try:  # noqa: SIM105
            os.waitpid(child, 0)
        except ChildProcessError:  # the rank ignores SIGCHLD; importing contextlib would take milliseconds
            pass
        return
    try:
        # Forked twice, it is no child of the rank, whose own wait() would find it.
        os.setsid()
        if not os.fork():
            _become_recorder(folder, listener, rank, run, stacks)
    finally:
        os._exit(0)


def _become_recorder(folder: str, listener: int, rank: int, run: str, stacks: bool) -> None:
    _leave_cores()
    os.dup2(listener, 0)
    os.set_inheritable(0, True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    # A launcher notices that a rank has died when its connection closes, so no copy may stay open.
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    os.chdir(home if sys.path[0] == home else "/")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_RANK_VARIABLES)}
    words = [sys.executable, "-m", "nvtop_py.launch.wrap_helper", folder, str(rank), run]
    os.execve(sys.executable, [*words, "stacks" if stacks else "no-stacks"], environment)


def _leave_cores() -> None:
    """Move to every core that the cgroup allows but the rank's own, if there are any."""
    own = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        os.sched_setaffinity(0, os.sched_getaffinity(0) - own or own)
    except OSError:
        return
