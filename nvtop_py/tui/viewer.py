"""The screen's state and behaviour, apart from any terminal: a player on one side, lines on the other."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from nvtop_py.errors import UserError
from nvtop_py.findings.rule import Finding
from nvtop_py.findings.rules import RULES, ranked
from nvtop_py.playback.player import Player
from nvtop_py.tui.controls import Controls
from nvtop_py.widgets.base.pane import Frame, Key
from nvtop_py.widgets.base.text import Line
from nvtop_py.widgets.dashboard import Dashboard
from nvtop_py.widgets.footer import Footer
from nvtop_py.widgets.timeline import timeline

SKIP_S = 10.0


class Viewer:
    """It is also the `Shell` of the panes.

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
        self._controls, self._job_output, self._trouble = controls, job_output, trouble
        self._told_trouble = False
        self._node_name = ""
        self._findings: Sequence[Finding] = ()
        self._footer = Footer()
        self.dashboard = Dashboard(self, self._footer, self._keys(), self.has_job)
        self.dashboard.ranks.preferred_run = os.environ.get("NVTOP_PY_RUN_SHOWN")
        if self.many_live_nodes and not self.has_job:
            self.dashboard.toggle(self.dashboard.nodes)

    def _keys(self) -> list[Key]:
        player = self.player

        def move(keys: str, label: str, help: str, action: Callable[[], object], always: bool = False) -> Key:
            def moved() -> None:
                action()
                self.think()

            return Key(keys, label if always or not player.live else "", help, moved)

        return [
            move("space", "pause", "pause, and go on; live, that is back to now", player.toggle_pause, True),
            move(",", "", "one sample back", partial(player.step, -1)),
            move(".", "", "one sample on", partial(player.step, 1)),
            move("[", "rewind", f"{SKIP_S:g} s back", partial(player.skip, -SKIP_S), True),
            move("]", "forward", f"{SKIP_S:g} s on", partial(player.skip, SKIP_S)),
            move("{", "", "back to a finding, by a tenth of the whole at most", partial(player.leap, -1)),
            move("}", "leap", "on to a finding, by a tenth of the whole at most", partial(player.leap, 1)),
            move("+ =", "faster", "play the past faster", partial(player.change_speed, 1)),
            move("-", "", "play the past more slowly", partial(player.change_speed, -1)),
            move("0", "", "to the start", partial(player.seek, float("-inf"))),
            move("9", "", "to the end; live, back to now", partial(player.seek, float("inf"))),
            Key("q f10", "quit", "close the screen; the job of `run` carries on", self._quit),
        ]

    def _quit(self) -> None:
        self.quitting = True

    @property
    def many_live_nodes(self) -> bool:
        return self.player.live and len(self.player.cluster.nodes) > 1

    @property
    def frame(self) -> Frame:
        cluster = self.player.cluster
        node = cluster.nodes.get(self._node_name) or next(iter(cluster.nodes.values()))
        return Frame(cluster, node, self._findings)

    def think(self) -> None:
        """Judge what the player shows now."""
        for _ in self.thinking():
            pass

    def thinking(self) -> Iterator[None]:
        """The same, a rule at a time, so that keys can be answered in between."""
        cluster, found = self.player.cluster, []
        for rule in RULES:
            found += [(rule, finding) for finding in rule.check(cluster)]
            yield
        if cluster is not self.player.cluster:  # a key has moved the player, and has had it judged
            return
        self._findings = ranked(found)
        self.player.note(self._findings)
        self.dashboard.update(self.frame)
        if self._job_output and self.dashboard.output:
            self.dashboard.output.take(self._job_output())
        if not self._told_trouble and (trouble := self._trouble()):
            self._told_trouble = True
            self.notify(trouble)

    def lines(self, width: int, height: int) -> list[Line]:
        if self.player.following:
            return self.dashboard.draw(width, height, "", [])
        position = self.player.position
        playback = "paused" if position.paused else "replay"
        return self.dashboard.draw(width, height, playback, timeline(position, width))

    def press(self, key: str, character: str | None = None) -> None:
        with self.refusals():
            self.dashboard.press(key, character)

    @contextmanager
    def refusals(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.notify(str(error))

    def notify(self, text: str) -> None:
        self._footer.notify(text)

    def ask(self, prompt: str, text: str, answered: Callable[[str], object]) -> None:
        self._footer.ask(prompt, text, answered)

    def confirm(self, question: str, agreed: Callable[[], object]) -> None:
        self._footer.confirm(question, agreed)

    def show(self, title: str, text: str) -> None:
        self.dashboard.show(title, text)

    def open_node(self, name: str) -> None:
        self._node_name = name
        self.dashboard.toggle(None)
        self.dashboard.update(self.frame)

    def signal(self, node: str, pid: int, start_ticks: int, number: int) -> None:
        from nvtop_py.tui.signals import send_signal

        question = self._controls.signal_question(self.player.cluster.nodes[node], pid, number)
        self.confirm(question, partial(send_signal, pid, start_ticks, number))

    def toggle_dcgm(self) -> None:
        node = self.frame.node
        self.confirm(self._controls.dcgm_question(node), partial(self._controls.toggle_dcgm, node))
