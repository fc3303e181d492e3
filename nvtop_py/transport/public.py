"""The stream of a `serve` that any local user can reach. It has the figures, and what `ps` would show."""

from msgspec import structs

from nvtop_py.collectors.processes.confinement import hides_processes
from nvtop_py.model.messages import Event, Layout, Message, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout
from nvtop_py.model.programs import program_name
from nvtop_py.model.stacks import Scheduling, StackLayout, StackSample
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.stream import Arrival

# A field that is not listed here is private, so a new one cannot leak by oversight.
_PUBLIC_FIELDS = (
    "pid", "start_ticks", "resolved", "exited", "user", "command", "started_wall_s", "ancestors", "inner_pid",
    "job", "job_certain", "run", "rank", "size", "cores", "gpus_held", "gpus_allowed", "mps", "cgroup",
    "container", "slurm_job", "program", "hidden",
)  # fmt: skip
_NO_STACKS = "a `serve` gives stacks only with a token or on a Unix socket"


class PublicStream(LiveStream):
    """It leaves out settings, libraries, stacks and what jobs wrote, so no finding can quote them either."""

    def poll(self, timeout_s: float) -> list[Arrival]:
        return [
            Arrival(node, public_part(message), viewer_s)
            for node, message, viewer_s in super().poll(timeout_s)
            if not (isinstance(message, Event) and message.kind in ("mark", "output"))
        ]


def public_part(message: Message) -> Message:
    if isinstance(message, Layout):
        return structs.replace(
            message,
            processes=message.processes and ProcessLayout(tuple(map(_public, message.processes.processes))),
            ranks=message.ranks and structs.replace(message.ranks, nccl_logs=()),
            stacks=message.stacks and StackLayout(note=_NO_STACKS, suspensions=message.stacks.suspensions),
        )
    if isinstance(message, Sample) and message.stacks:
        counts = tuple(
            Scheduling(
                row.pid,
                row.on_core_us,
                row.queued_us,
                row.cpu_us,
                throttled=row.throttled,
                by_monitor_us=row.by_monitor_us,
            )
            for row in message.stacks.scheduling
        )
        return structs.replace(message, stacks=StackSample(counts))
    return message


def _public(process: ProcessInfo) -> ProcessInfo:
    public = ProcessInfo(**{name: getattr(process, name) for name in _PUBLIC_FIELDS})
    return structs.replace(public, command=(program_name(process.command),)) if hides_processes() else public
