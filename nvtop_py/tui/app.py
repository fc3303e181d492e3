"""The Textual app: it gives the viewer a terminal, its keys and one timer."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

from rich.segment import Segment
from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.color import Color
from textual.filter import LineFilter
from textual.screen import Screen

from nvtop_py.core.intervals import interval_for
from nvtop_py.core.settings import CHOICES, Theme, save_setting, settings_path
from nvtop_py.core.wording import capitalised
from nvtop_py.tui.driver import Driver
from nvtop_py.tui.first_frame import ENDING_SIGNALS, AlternateScreen
from nvtop_py.tui.prompt import PromptInput
from nvtop_py.tui.viewer import Viewer
from nvtop_py.widgets.base.board import Board
from nvtop_py.widgets.base.palette import in_ascii

_TEXTUALS_KEYS = ("ctrl+c", "ctrl+z", "ctrl+p", "ctrl+q")
# The samples of many nodes arrive all the time: they are taken in batches, and drawn once an interval.
BATCH_S = 0.04
KEY_S = 0.001  # time enough for a waiting key to get through
# Live, a sample wakes the app. The timer is then only there to notice that one is late.
LATE_S = 1.25


class _OnlyAscii(LineFilter):
    """Keeps Textual's own parts, such as the command palette, to ASCII."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [segment._replace(text=in_ascii(segment.text)) for segment in segments]


_ONLY_ASCII = _OnlyAscii()


class MonitorApp(App[None]):
    TITLE = "nvtop-py"
    CSS = "Screen { overflow: hidden hidden; layers: default prompt; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c", "interrupt", priority=True),
        Binding("ctrl+z", "stop", priority=True),
    ]

    def __init__(self, viewer: Viewer, look: Theme, alternate: AlternateScreen | None = None) -> None:
        self.alternate = alternate or AlternateScreen()
        self.write_to_terminal: Callable[[str], None] | None = None  # the driver sets it
        super().__init__(Driver)
        self._viewer, self._look = viewer, look
        viewer.to_clipboard = self.copy_to_clipboard
        self._woken = asyncio.Event()
        self._prompt: PromptInput | None = None
        self._board = Board(look, self.console.color_system)

    def compose(self) -> ComposeResult:
        yield self._board

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *[_ONLY_ASCII] * (self._look.glyphs == "ascii")]

    def on_mount(self) -> None:
        self._choose_theme()
        for number in ENDING_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self.exit)
        if self.alternate.signals:
            self.exit()
        self.app_resume_signal.subscribe(self, lambda _: self._board.refresh())
        self._viewer.player.poll()
        self._viewer.update()
        self._draw()
        self.run_worker(self._follow())

    async def _follow(self) -> None:
        loop, viewer, player = asyncio.get_running_loop(), self._viewer, self._viewer.player
        many = viewer.many_live_nodes
        descriptor = None if many else player.fileno()
        if descriptor is not None:
            loop.add_reader(descriptor, self._woken.set)
        began_s = updated_s = polled_s = time.monotonic()
        every_s = interval_for(len(player.session.statuses)) if many else 1.0
        try:
            while True:
                if many:  # a batch that took long has left more waiting, and only keys come before that
                    wait_s = max(polled_s + BATCH_S - time.monotonic(), KEY_S)
                else:
                    wait_s = LATE_S if player.following else player.wake_in_s()
                timer = loop.call_later(wait_s, self._woken.set)
                await self._woken.wait()
                timer.cancel()
                polled_s, fresh, now_s = time.monotonic(), player.poll(), time.monotonic()
                # In the first seconds nodes are still connecting, and the screen should keep up with them.
                interval_s = min(viewer.node.interval_s, every_s, (now_s - began_s) / 4)
                if (fresh and not many) or now_s - updated_s >= interval_s:
                    updated_s = now_s
                    for _ in viewer.updating():
                        if many:
                            await asyncio.sleep(KEY_S)
                    self._draw()
                    # With a thousand nodes this takes much of a second, and taking samples must get its turn.
                    updated_s = max(updated_s, time.monotonic() - every_s / 10)
                await asyncio.sleep(0)  # the loop saw the descriptor once more before we had read from it
                self._woken.clear()
        finally:
            if descriptor is not None:
                loop.remove_reader(descriptor)

    def _draw(self) -> None:
        uncovered = self.alternate.showing and len(self.screen_stack) == 1 and not self._prompt
        self._board.show(self._viewer.lines(*self.size), self.write_to_terminal if uncovered else None)
        if (prompt := self._viewer.footer.prompt) and not self._prompt:
            self._prompt = PromptInput(prompt, self._board.ground, self._answer)
            self._prompt.open(self.screen)

    def _answer(self, text: str | None) -> None:
        self._prompt = None
        self._viewer.answer(text)
        self._draw()

    def action_interrupt(self) -> None:
        if self._viewer.has_job:
            os.kill(os.getppid(), signal.SIGINT)
        else:
            self.exit()

    def action_stop(self) -> None:
        if self._viewer.has_job:
            os.kill(os.getppid(), signal.SIGTSTP)
        self.action_suspend_process()

    def on_resize(self) -> None:
        self.call_next(self._draw)

    async def on_event(self, event: events.Event) -> None:
        """Each key is acted on before the next is read, since a key may open or close the prompt.

        Textual would send keys that were typed ahead to whatever had the focus when they arrived.
        """
        if not isinstance(event, events.Key) or event.key in _TEXTUALS_KEYS or len(self.screen_stack) > 1:
            await super().on_event(event)
        elif self._prompt:
            await self._prompt.press(event)
        else:
            self._press(event.key, event.character)

    def _press(self, key: str, character: str | None = None) -> None:
        self._viewer.press(key, character)
        if self._viewer.quitting:
            self.exit()
        self._draw()
        if not self._viewer.player.following:
            self._woken.set()  # the next tick may now be due at another time

    def _point(self, event: events.MouseEvent, act: Callable[[int, int], None]) -> None:
        if len(self.screen_stack) == 1 and not self._prompt:
            act(event.screen_x, event.screen_y)
            self._draw()

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.button == 1:
            self._point(event, self._viewer.dashboard.click)

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if event.button == 1:
            self._point(event, lambda _, y: self._viewer.dashboard.drag(y))

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._point(event, partial(self._viewer.dashboard.wheel, notches=1))

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._point(event, partial(self._viewer.dashboard.wheel, notches=-1))

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for key in self._viewer.dashboard.offered():
            first = key.keys.split()[0]
            yield SystemCommand(capitalised(key.help), f"key {first}", partial(self._press, first))
        for name, values in CHOICES.items():
            for value in values:
                yield SystemCommand(
                    f"Set {name}: {value}", "saved for next time", partial(self._set, name, value)
                )

    def _set(self, name: str, value: str) -> None:
        self._look = self._look._replace(**{name: value})
        self._board.set_theme(self._look)
        self._choose_theme()
        with self._viewer.refusals():
            save_setting(settings_path(), name, value)
        self._draw()

    def _choose_theme(self) -> None:
        """Sets the theme of Textual's own parts, such as the command palette."""
        self.theme = f"{'ansi' if self._look.colors in ('16', 'none') else 'textual'}-{self._look.theme}"
