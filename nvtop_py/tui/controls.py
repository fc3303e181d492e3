"""What the screen can do to the world: signal a process, and turn DCGM on or off."""

import signal

from nvtop_py.errors import UserError
from nvtop_py.snapshot import Node
from nvtop_py.transport.stream import CollectorStream


class Controls:
    """`stream` is None for a recording. Each check raises `UserError` with the reason for a refusal."""

    def __init__(self, stream: CollectorStream | None = None, readonly: bool = False) -> None:
        self._stream = stream
        self._readonly = readonly

    def _live_stream(self, node: Node) -> CollectorStream:
        if self._stream is None:
            raise UserError("This is a recording.")
        if node.simulated:
            raise UserError("This node is simulated.")
        if self._readonly:
            raise UserError("The monitor was started with --readonly.")
        return self._stream

    def signal_question(self, node: Node, pid: int, number: int) -> str:
        if not self._live_stream(node).is_local(node.name):
            raise UserError(f"Signals go only to processes on this machine, and this one is on {node.name}.")
        process = node.processes.by_pid.get(pid)
        about = f" of {process.user} ({' '.join(process.command)[:60]})" if process else ""
        return f"Send {signal.Signals(number).name} to process {pid}{about}?"

    def dcgm_question(self, node: Node) -> str:
        if self._live_stream(node).options.dcgm:
            return "Stop reading DCGM?"
        return "While DCGM measures SM activity, it locks Nsight and CUPTI out of these GPUs. Turn it on?"

    def toggle_dcgm(self, node: Node) -> None:
        """A collector takes no commands, so it is started again."""
        stream = self._live_stream(node)
        stream.restart(stream.options._replace(dcgm=not stream.options.dcgm))
