"""The `a` key: have the collector check a process, put its question to the user, and tell the outcome."""

from functools import partial

from nvtop_py.core.errors import UserError
from nvtop_py.session.attacher import QUESTIONS, Attacher
from nvtop_py.tui.controls import Controls
from nvtop_py.widgets.base.pane import Frame
from nvtop_py.widgets.footer import Footer


class AttachDialog:
    def __init__(self, controls: Controls, footer: Footer) -> None:
        self._controls, self._footer = controls, footer
        self._attacher = Attacher(controls.request)
        self._target: tuple[str, int] | None = None  # the node and pid whose reply is awaited

    def begin(self, frame: Frame, node: str, pid: int, force: bool = False, confirmed: bool = False) -> None:
        if self._target:
            raise UserError(f"The attach to pid {self._target[1]} is not over yet.")
        self._controls.stream_to(frame.snapshot.nodes[node])
        self._attacher.request(frame.snapshot.nodes[node], pid, frame.findings, force, confirmed)
        self._target = node, pid
        self._footer.notify(f"{'Attaching to' if confirmed else 'Checking'} pid {pid}…")

    def update(self, frame: Frame) -> None:
        """Call it with each new frame of the present."""
        target, self._target = self._target, None
        if target is None:
            return
        reply = self._attacher.reply(frame.snapshot)
        if reply.state in QUESTIONS:
            go_on = partial(self.begin, frame, *target, force=reply.state == "needs-force", confirmed=True)
            self._footer.confirm(f"{' '.join(reply.text.split())} {QUESTIONS[reply.state]}", go_on)
            return
        if reply.state != "attached":
            self._target = target
        if reply.text:
            self._footer.notify(reply.text)
