"""Collectors as an overlapping step of a running Slurm job: inside its cgroups and its private /dev/shm."""

import contextlib
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from nvtop_py.collectors.options import Options
from nvtop_py.core.errors import UserError
from nvtop_py.model.encoding import END_MARK
from nvtop_py.model.requests import Request, encode_request
from nvtop_py.transport.channel import Channel, Outcome, Route, Watch
from nvtop_py.transport.child import Child
from nvtop_py.transport.hosts import expand, is_this_host
from nvtop_py.transport.ssh import collector_line, explain

CONTROLLER_TIMEOUT_S = 15.0
# The step shares every CPU, byte and GPU of the job, holds none, and outlives any one of its tasks.
SRUN_OPTIONS = (
    "--overlap", "--whole", "--mem=0", "--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none",
    "--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--label", "--chdir=/", "--export=ALL",
    "--job-name=nvtop-py",
)  # fmt: skip
# Each task names its node, runs the collector without the variables that would make it look like a rank,
# and reports how that ended. It exits with 0, or the job's accounting would show a failed step.
_TASK = (
    'trap : TERM INT HUP USR1 USR2; printf "\\n\\035node %s\\n" "$SLURMD_NODENAME"; '
    "unset SLURM_PROCID SLURM_LOCALID SLURM_NTASKS SLURM_NPROCS SLURM_STEP_NUM_TASKS; "
    '"$@"; printf "\\n\\035exit %s\\n" $?'
)
_LABELLED = re.compile(rb" *(\d+): (.*)", re.DOTALL)
_NOTE = b"\x1d"
_ALIVE = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING")
_NO_SUCH_JOB = "Invalid job id"


def _environment() -> dict[str, str]:
    """Slurm's commands take defaults from these variables, which describe the user's job and not our step."""
    kept = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS")
    dropped = ("SLURM_", "SRUN_", "SQUEUE_", "NVTOP_PY_TOKEN")
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(kept) or not name.startswith(dropped)
    }


def _squeue(job: str) -> list[str]:
    return ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%i %A %T %N"]


def _ask(command: list[str]) -> str:
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
            env=_environment(), timeout=CONTROLLER_TIMEOUT_S,
        )  # fmt: skip
    except OSError as error:
        raise UserError(
            f"--job needs Slurm's {command[0]} ({error.strerror}); name the nodes with -H"
        ) from None
    except subprocess.TimeoutExpired:
        raise UserError("Slurm's controller does not answer; name the nodes with -H") from None
    if answer.returncode and _NO_SUCH_JOB not in answer.stderr:
        complaint = (answer.stderr.strip() or f"{command[0]} failed").splitlines()[-1]
        raise UserError(f"{complaint}; name the nodes with -H")
    return answer.stdout


def job_routes(job: str, remote_command: str | None) -> list[Route]:
    """One step for all nodes, unless the job has more GPUs on some: no one step can ask for that."""
    if not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", job):
        raise UserError(f"'{job}' is no Slurm job id; 'squeue --me' lists yours", 2)
    collector_line(Options(), remote_command)  # refuses a command that cannot be split
    rows = [row for line in _ask(_squeue(job)).splitlines() if job in (row := line.split())[:2]]
    if not rows:
        raise UserError(f"Slurm has no job {job}; 'squeue --me' lists yours")
    _, number, state, *nodelist = rows[0]
    if state not in _ALIVE or not nodelist:
        raise UserError(f"job {job} is {state.lower()}; --job joins a job that is running")
    gpus: dict[str, int] = {}
    with contextlib.suppress(UserError):
        gpus = gpus_by_node(_ask(["scontrol", "--details", "show", "job", number]), number)
    nodes = expand(nodelist[0])
    groups = [nodes] if len({gpus.get(node, 0) for node in nodes}) == 1 else [[node] for node in nodes]
    return [_route(_Step(number, gpus.get(group[0], 0)), group, remote_command) for group in groups]


def gpus_by_node(details: str, job: str) -> dict[str, int]:
    """From the lines of `scontrol --details show job` such as 'Nodes=a[1-2] ... GRES=gpu:h100:2(IDX:0-1)'."""
    own = next((part for part in details.split("\n\n") if part.strip().startswith(f"JobId={job} ")), "")
    return {
        node: sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:([0-9]{1,4})(?=[(,]|$)", resources)))
        for nodes, resources in re.findall(r"^ +Nodes=(\S+) .*GRES=(\S*)", own, re.MULTILINE)
        for node in expand(nodes)
    }


@dataclass
class _Step:
    job: str
    # Unless it asks for them by number, a step of one task gets one task's share of a job that was given
    # --gpus-per-task or --gpus, and a cgroup hides the rest. Set to 0 if Slurm will not have it.
    gpus: int


def _route(step: _Step, nodes: list[str], remote_command: str | None) -> Route:
    def open_channel(wanted: Sequence[str], options: Options, watch: Watch) -> Channel:
        return StepChannel(step, wanted, [*collector_line(options, remote_command), "--end-mark"], watch)

    return Route(tuple(nodes), open_channel, local=tuple(filter(is_this_host, nodes)))


class StepChannel:
    """One srun with a task on each node.

    srun cuts lines at 1,024 bytes and interleaves its tasks, so a newline means nothing here: pieces are
    joined by their task's label, up to the mark that ends a message.
    """

    def __init__(self, step: _Step, nodes: Sequence[str], collector: Sequence[str], watch: Watch) -> None:
        self._step = step
        self._job = step.job
        self._watch = watch
        self._running = set(nodes)
        self._alone = len(nodes) == 1
        self._nodes: dict[int, str] = {}  # by task
        self._partial = b""
        self._stopped: dict[str, tuple[int, int] | None] = {}  # task and exit status, if it got to say them
        self._squeue: Child | None = None
        self._answer = b""
        shape = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"]
        if step.gpus:
            # For one node the total is enough, and Slurm refuses a count per node above the job's mean.
            shape += [f"--gpus={step.gpus * len(nodes)}", *[f"--gres=gpu:{step.gpus}"] * (len(nodes) > 1)]
        command = ["srun", f"--jobid={step.job}", *shape, *SRUN_OPTIONS, "sh", "-c", _TASK, "sh", *collector]
        self._srun = Child(command, watch, environment=_environment())

    @property
    def failing(self) -> bool:
        return bool(self._stopped) or self._srun.closed_s is not None

    def receive(self, descriptor: int) -> list[tuple[str, bytes]]:
        if self._squeue and self._squeue.owns(descriptor):
            self._answer += self._squeue.read(descriptor)
            return []
        *lines, rest = (self._partial + self._srun.read(descriptor)).split(b"\n")
        self._partial = rest[-4096:]
        pieces: dict[str, list[bytes]] = {}
        for labelled in filter(None, map(_LABELLED.match, lines)):
            task, piece = int(labelled[1]), labelled[2]
            if piece.startswith(_NOTE):
                self._note(task, *piece[1:].decode(errors="replace").partition(" ")[::2])
            elif task in self._nodes:
                pieces.setdefault(self._nodes[task], []).append(piece)
        return [(node, b"".join(parts).replace(END_MARK, b"\n")) for node, parts in pieces.items()]

    def _note(self, task: int, what: str, value: str) -> None:
        if what == "node":
            self._nodes[task] = value
        elif value.isdecimal() and (node := self._nodes.get(task, "")) in self._running:
            self._running.remove(node)
            self._stopped[node] = task, int(value)

    def outcomes(self) -> dict[str, Outcome]:
        """Only the controller can tell the end of the job from the loss of a collector."""
        if self._srun.exit_report():
            self._stopped |= dict.fromkeys(self._running)
            self._running.clear()
        if not self._stopped:
            return {}
        if self._squeue is None:
            try:
                self._squeue = Child(_squeue(self._job), self._watch, environment=_environment())
            except OSError:
                return self._outcomes_in(None)
        if (report := self._squeue.exit_report()) is None:
            return {}
        rows = [row for line in self._answer.decode(errors="replace").splitlines() if (row := line.split())]
        states = [row[2] for row in rows if len(row) > 2 and row[1] == self._job]
        self._squeue.close()
        self._squeue, self._answer = None, b""
        return self._outcomes_in(
            states[0] if states else "GONE" if _NO_SUCH_JOB in report[1] or report[0] == 0 else None
        )

    def _outcomes_in(self, state: str | None) -> dict[str, Outcome]:
        stopped, self._stopped = self._stopped, {}
        if state and state not in _ALIVE:
            how = "" if state in ("GONE", "COMPLETING", "COMPLETED") else f" ({state.lower()})"
            return dict.fromkeys(stopped, Outcome(f"job {self._job} has ended{how}", ended=True))
        stderr = self._srun.stderr_tail.decode(errors="replace")
        errors = re.findall(r"^srun: error: (.*)", stderr, re.MULTILINE)
        if self._alone and errors and re.search(r"gres|generic resource", errors[0], re.IGNORECASE):
            self._step.gpus = 0
        outcomes = dict.fromkeys(stopped, Outcome(f"srun: {errors[0][:300] if errors else 'its step ended'}"))
        for node, ending in stopped.items():
            if ending:
                task, status = ending
                own = "\n".join(re.findall(rf"^ *{task}: (.*)", stderr, re.MULTILINE))
                outcomes[node] = explain(node, 128 - status if 128 < status < 160 else status, own)
        return outcomes

    def request(self, node: str, request: Request) -> bool:
        return self._srun.write(encode_request(structs.replace(request, slurm_node=node)))

    def finish(self) -> None:
        self._srun.finish()

    def close(self) -> None:
        # SIGTERM would make srun kill its tasks, and leave a cancelled step in the job's accounting.
        self._srun.close(gently=True)
        if self._squeue:
            self._squeue.close()
