"""What the screen can do to the world: signal a process, take stacks, attach, and turn DCGM on or off."""

import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nvtop_py.core.errors import UserError
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.model.requests import Request, TakeStacks
from nvtop_py.processes.rows import ProcessRow
from nvtop_py.session.stack_requester import request_id, send_requests
from nvtop_py.stacks.rows import ProcessRef
from nvtop_py.transport.stream import CollectorStream

if TYPE_CHECKING:
    from nvtop_py.tui.machine_processes import MachineProcesses

SAMPLING_S = 0.8  # so that the answer comes with the next tick


class Controls:
    """`stream` is None for a recording. Each check raises `UserError` with the reason for a refusal."""

    def __init__(self, stream: CollectorStream | None = None, readonly: bool = False) -> None:
        self._stream = stream
        self._readonly = readonly
        self._machine: MachineProcesses | None = None

    def stream_to(self, node: Node) -> CollectorStream:
        """Raises `UserError` unless this screen may change things on that node."""
        if self._stream is None:
            raise UserError("This is a recording.")
        if node.simulated:
            raise UserError("This node is simulated.")
        if self._readonly:
            raise UserError("The monitor was started with --readonly.")
        return self._stream

    def signal_question(self, node: Node, pid: int, number: int) -> str:
        if not self.stream_to(node).is_local(node.name):
            raise UserError(f"Signals go only to processes on this machine, and this one is on {node.name}.")
        process = node.processes.by_pid.get(pid) or (self._machine and self._machine.find(pid))
        about = f" of {process.user} ({' '.join(process.command)[:60]})" if process else ""
        return f"Send {signal.Signals(number).name} to process {pid}{about}?"

    def all_processes(self, node: Node) -> Sequence[ProcessRow]:
        if self._stream is None or node.simulated:
            raise UserError(
                f"A {'simulated node' if self._stream else 'recording'} has only the jobs' processes."
            )
        if not self._stream.is_local(node.name):
            raise UserError(f"Only this machine's processes can all be listed. Run nvtop-py on {node.name}.")
        from nvtop_py.tui.machine_processes import MachineProcesses

        self._machine = self._machine or MachineProcesses(self._stream.options.users)
        return self._machine.rows()

    def take_stacks(self, snapshot: Snapshot, processes: Sequence[ProcessRef], pause: bool) -> int:
        node = snapshot.nodes[processes[0].host]
        if self._stream is None:
            raise UserError("This is a recording: it has only the stacks that were taken when it was made.")
        stream = self.stream_to(node) if pause or "ranks" in node.simulated else self._stream
        request = TakeStacks(request_id(snapshot), (), SAMPLING_S, pause, by_user=True)
        if not send_requests(stream.request, processes, request):
            from nvtop_py.session.stack_query import TAKES_NO_REQUESTS

            raise UserError(f"{node.name}: {node.stacks.note or node.cause or TAKES_NO_REQUESTS}.")
        return request.id

    def request(self, node: str, request: Request) -> bool:
        return self._stream is not None and self._stream.request(node, request)

    def dcgm_question(self, node: Node) -> str:
        if self.stream_to(node).options.dcgm:
            return "Stop reading DCGM?"
        return "While DCGM measures SM activity, it locks Nsight and CUPTI out of these GPUs. Turn it on?"

    def toggle_dcgm(self, node: Node) -> None:
        """A collector's options are fixed, so it is started again."""
        stream = self.stream_to(node)
        stream.restart(stream.options._replace(dcgm=not stream.options.dcgm))
