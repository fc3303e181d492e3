"""The screen's state and behaviour, apart from any terminal: a player on one side, lines on the other."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from nvtop_py.core.errors import UserError
from nvtop_py.core.finding import Finding
from nvtop_py.core.node import NodeStatus
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import printable
from nvtop_py.processes.rows import ProcessRow
from nvtop_py.session.playback.player import Player
from nvtop_py.session.timeline import past_findings
from nvtop_py.stacks.rows import ProcessRef
from nvtop_py.tui.attaching import AttachDialog
from nvtop_py.tui.controls import Controls
from nvtop_py.widgets.base.pane import Copy, Key, Scene
from nvtop_py.widgets.base.text import Line
from nvtop_py.widgets.dashboard import Dashboard
from nvtop_py.widgets.footer import Footer
from nvtop_py.widgets.timeline import timeline

SKIP_S = 10.0


class Viewer:
    """Holds the screen's state, and is the `Shell` of the panes.

    `job_output` gives what the job of `run` has newly printed, and `trouble` a problem to tell once.
    """

    def __init__(
        self,
        player: Player,
        controls: Controls,
        job_output: Callable[[], bytes] | None = None,
        trouble: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.player = player
        self.has_job = job_output is not None
        self.quitting = False
        self.to_clipboard: Callable[[str], None] = lambda text: None  # the app sets it
        self._controls, self._job_output, self._trouble = controls, job_output, trouble
        self._told_trouble = False
        self._node_name = ""
        self._listed: tuple[str, int, Sequence[ProcessRow]] = "", 0, ()  # a node, its samples, its processes
        self.scene: Scene  # what the screen shows; each update makes a new one
        self.footer = Footer()
        self.notify, self.ask, self.confirm = self.footer.notify, self.footer.ask, self.footer.confirm
        self._attaching = AttachDialog(controls, self.footer)
        self.dashboard = Dashboard(self, self.footer, self._keys(), self.has_job)
        self.show, self.show_stacks = self.dashboard.show, self.dashboard.show_stacks
        self.dashboard.ranks.preferred_run = os.environ.get("NVTOP_PY_RUN_SHOWN")
        if self.many_live_nodes and not self.has_job:
            self.dashboard.toggle(self.dashboard.nodes)

    def _keys(self) -> list[Key]:
        player = self.player

        def move(keys: str, label: str, help: str, action: Callable[[], object], always: bool = False) -> Key:
            def moved() -> None:
                action()
                self.update()

            return Key(keys, label if always or not player.live else "", help, moved)

        return [
            move(
                "space",
                "pause",
                "pause or resume; a live screen resumes at the present",
                player.toggle_pause,
                True,
            ),
            move(",", "", "one sample back", partial(player.step, -1)),
            move(".", "", "one sample forward", partial(player.step, 1)),
            move("[", "rewind", f"{SKIP_S:g} s back", partial(player.skip, -SKIP_S), True),
            move("]", "forward", f"{SKIP_S:g} s forward", partial(player.skip, SKIP_S)),
            move("{", "", "the finding before, or 10% back if that is nearer", partial(player.leap, -1)),
            move(
                "}",
                "next finding",
                "the next finding, or 10% forward if that is nearer",
                partial(player.leap, 1),
            ),
            Key(
                "@",
                "" if player.live else "go to",
                "go to a time, or to the next finding",
                self._ask_for_time,
            ),
            move("+ =", "faster", "replay faster", partial(player.change_speed, 1)),
            move("-", "", "replay more slowly", partial(player.change_speed, -1)),
            move("0", "", "to the start", partial(player.seek, float("-inf"))),
            move(
                "9", "", "to the end, or on a live screen to the present", partial(player.seek, float("inf"))
            ),
            Key("q f10", "quit", "close the screen; the job of `run` carries on", self._quit),
        ]

    def _ask_for_time(self) -> None:
        def go_to(text: str) -> None:
            self.player.go_to(text)
            self.update()

        self.ask("Go to 02:30, 10m, -30s, or Enter for the next finding", "", go_to)

    def _quit(self) -> None:
        self.quitting = True

    @property
    def many_live_nodes(self) -> bool:
        return self.player.live and len(self.player.session.statuses) > 1

    @property
    def node(self) -> NodeStatus:
        """This is the node that the GPU, link, kernel and process panes show."""
        nodes = self.player.session.statuses
        return nodes.get(self._node_name) or next(iter(nodes.values()))

    def update(self) -> None:
        """Takes a snapshot of what the player shows now, with its findings."""
        for _ in self.updating():
            pass

    def updating(self) -> Iterator[None]:
        """Does the same in small steps, so that keys can be answered in between."""
        session = self.player.session
        yield from self.player.judging()
        if session is not self.player.session:  # a key has moved the player, and has updated the screen
            return
        self._show(session.snapshot, session.findings, session.calm and self.player.following)
        if self.player.following and not self.footer.prompt:
            with self.refusals():
                self._attaching.update(self.scene)
        if self._job_output and self.dashboard.output:
            self.dashboard.output.take(self._job_output())
        if not self._told_trouble and (trouble := self._trouble()):
            self._told_trouble = True
            self.notify(trouble)

    def _show(self, snapshot: Snapshot, findings: Sequence[Finding], calm: bool = False) -> None:
        node = snapshot.nodes.get(self._node_name) or snapshot.ordered[0]
        position = self.player.position
        past = past_findings(position, snapshot.wall_s or position.wall_s, findings)
        self.scene = Scene(snapshot, node, findings, past, self.player.live)
        self.dashboard.update(self.scene, calm)

    def lines(self, width: int, height: int) -> list[Line]:
        if self.player.following:
            return self.dashboard.draw(width, height, "", [])
        position = self.player.position
        playback = "paused" if position.paused else "replay"
        return self.dashboard.draw(width, height, playback, timeline(position, width))

    def press(self, key: str, character: str | None = None) -> None:
        with self.refusals():
            self.dashboard.press(key, character)

    def answer(self, text: str | None) -> None:
        """Closes the footer's prompt with what was typed. None is Escape."""
        with self.refusals():
            self.footer.answer(text)
        self.dashboard.update(self.scene)

    @contextmanager
    def refusals(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.notify(str(error))

    def copy(self, copy: Copy) -> None:
        """Control characters are spelled out, since a terminal would act on them when they are pasted."""
        self.to_clipboard("\n".join(map(printable, copy.text.split("\n"))))
        self.notify(f"Copied {copy.what}. If your terminal does not allow that, Y shows it to select.")

    def all_processes(self) -> Sequence[ProcessRow]:
        """A plain pause keeps the list that showed. There is none for any other moment of the past."""
        node = self.scene.node
        if self.player.following or not self.player.live:
            self._listed = node.name, node.samples, self._controls.all_processes(node)
        if self._listed[:2] != (node.name, node.samples):
            raise UserError("The past has only the jobs' processes. Press 9 to go back to now.")
        return self._listed[2]

    def open_node(self, name: str) -> None:
        self._node_name = name
        self.dashboard.toggle(None)
        self._show(self.scene.snapshot, self.scene.findings)

    def take_stacks(self, processes: Sequence[ProcessRef], pause: bool) -> int:
        if self.player.live and not self.player.following:
            raise UserError("These are the stacks that had been taken by then. Press 9 to go back to now.")
        return self._controls.take_stacks(self.scene.snapshot, processes, pause)

    def signal(self, node: str, pid: int, start_ticks: int, number: int) -> None:
        from nvtop_py.tui.signals import send_signal  # with the readers of /proc, which are slow to load

        question = self._controls.signal_question(self.scene.snapshot.nodes[node], pid, number)
        self.confirm(question, partial(send_signal, pid, start_ticks, number))

    def attach(self, node: str, pid: int) -> None:
        if self.player.live and not self.player.following:
            raise UserError("This is the past. Press 9 to go back to now.")
        self._attaching.begin(self.scene, node, pid)

    def toggle_dcgm(self) -> None:
        node = self.scene.node
        self.confirm(self._controls.dcgm_question(node), partial(self._controls.toggle_dcgm, node))
