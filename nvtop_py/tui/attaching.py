"""The `a` key: have the collector check a process, put its question to the user, and tell the outcome."""

from functools import partial

from nvtop_py.core.errors import UserError
from nvtop_py.session.attacher import QUESTIONS, Attacher
from nvtop_py.tui.controls import Controls
from nvtop_py.widgets.base.pane import Scene
from nvtop_py.widgets.footer import Footer


class AttachDialog:
    def __init__(self, controls: Controls, footer: Footer) -> None:
        self._controls, self._footer = controls, footer
        self._attacher = Attacher(controls.request)
        self._target: tuple[str, int] | None = None  # the node and pid whose reply is awaited

    def begin(self, scene: Scene, node: str, pid: int, force: bool = False, confirmed: bool = False) -> None:
        if self._target:
            raise UserError(f"The attach to pid {self._target[1]} is not over yet.")
        self._controls.stream_to(scene.snapshot.nodes[node])
        self._attacher.request(scene.snapshot.nodes[node], pid, scene.findings, force, confirmed)
        self._target = node, pid
        self._footer.notify(f"{'Attaching to' if confirmed else 'Checking'} pid {pid}…")

    def update(self, scene: Scene) -> None:
        """Call it with each new scene of the present."""
        target, self._target = self._target, None
        if target is None:
            return
        reply = self._attacher.reply(scene.snapshot)
        if reply.state in QUESTIONS:
            go_on = partial(self.begin, scene, *target, force=reply.state == "needs-force", confirmed=True)
            self._footer.confirm(f"{' '.join(reply.text.split())} {QUESTIONS[reply.state]}", go_on)
            return
        if reply.state != "attached":
            self._target = target
        if reply.text:
            self._footer.notify(reply.text)
