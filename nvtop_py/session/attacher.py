"""The viewer's side of `attach`: it sends one request at a time, and finds the collector's reply."""

from collections.abc import Callable, Sequence

from nvtop_py.core.errors import UserError
from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.model.kernels import AttachReply
from nvtop_py.model.requests import Attach, Request

REPLY_TIMEOUT_S = 10.0
QUESTIONS = {"ready": "Attach?", "needs-force": "Attach, although the job may hang for good?"}


class Attacher:
    def __init__(self, send: Callable[[str, Request], bool]) -> None:
        self._send = send
        self._node = ""
        self._id = 0
        self._due_s: float | None = None

    def request(
        self, node: Node, pid: int, findings: Sequence[Finding], force: bool = False, confirmed: bool = False
    ) -> None:
        """Unless `confirmed`, the collector only checks, and replies with what the user must be told."""
        process = node.processes.by_pid.get(pid)
        for finding in findings:
            if finding.id == "rank-stalled" and process and finding.job == process.job:
                raise UserError(
                    f"pid {pid} is in a stalled job, which attaching could freeze. {finding.summary}"
                )
        # The collector of `run` outlives a screen, and still holds its replies to the last one.
        self._id = 1 + max([self._id, *(reply.id for reply in node.kernels.layout.attaches)])
        self._node = node.name
        self._due_s = None
        request = Attach(self._id, pid, process.start_ticks if process else 0, force, confirmed)
        if not self._send(node.name, request):
            why = "it is behind 'serve', or its nvtop-py is too old" if node.state == "live" else node.cause
            raise UserError(f"cannot attach on {node.name}: {why}; attach on that node itself")

    def reply(self, snapshot: Snapshot) -> AttachReply:
        """Says where the last request stands. Raises `UserError` if it was refused or its node lost."""
        node = snapshot.nodes[self._node]
        self._due_s = self._due_s or snapshot.now_s + 2 * node.interval_s + REPLY_TIMEOUT_S
        replies = (reply for reply in node.kernels.layout.attaches if reply.id == self._id)
        reply = next(replies, None)
        if node.state in ("unreachable", "ended") or (reply is None and snapshot.now_s > self._due_s):
            raise UserError(
                f"lost {node.name} while attaching: {node.cause or 'its collector does not reply'}"
            )
        if reply is None:
            return AttachReply(self._id, "working")
        if reply.state == "refused":
            raise UserError(f"{node.name}: {reply.text}" if len(snapshot.nodes) > 1 else reply.text)
        return reply
