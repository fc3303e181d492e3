"""Textual's terminal driver, changed to draw over the first frame and to sleep while no key is pressed.

This is the one use of Textual's private API. tests/integration/screen/test_driver.py pins what it relies on.
"""

import os
import sys
from codecs import getincrementaldecoder
from typing import Any

from textual._xterm_parser import XTermParser
from textual.drivers.linux_driver import LinuxDriver

from nvtop_py.core.polling import readable
from nvtop_py.tui.first_frame import AlternateScreen

# A lone Escape is told from the start of a sequence by a time-out, which the parser notices on its ticks.
TICK_S = 0.05
TICKS_AFTER_INPUT = 20


class Driver(LinuxDriver):
    def __init__(self, app: Any, **options: Any) -> None:
        super().__init__(app, **options)
        self._file = sys.__stdout__  # Textual takes standard error, which may be redirected
        self._alternate: AlternateScreen = app.alternate
        self._stopped, self._stop = os.pipe()
        app.write_to_terminal = self.write

    def write(self, data: str) -> None:
        """Draws over the first frame, without wiping it."""
        if self._alternate.changed_by(data):
            super().write(data)

    def run_input_thread(self) -> None:
        """Sleeps until there is input. Textual's loop wakes ten times a second."""
        parser, decode = XTermParser(self._debug), getincrementaldecoder("utf-8")("replace").decode
        ticks = 0
        while self._stopped not in (ready := self._wait(TICK_S if ticks else None)):
            ticks = TICKS_AFTER_INPUT if ready else ticks - 1
            try:
                data = os.read(self.fileno, 4096) if ready else None
            except OSError:
                data = b""
            if data == b"":  # the terminal is gone
                self._app.call_later(self._app.exit)
                return
            text = decode(data) if data else ""
            for event in [*(parser.feed(text) if text else ()), *parser.tick()]:
                self.process_message(event)

    def _wait(self, timeout_s: float | None) -> list[int]:
        return readable([self.fileno, self._stopped], timeout_s)

    def disable_input(self) -> None:
        os.write(self._stop, b".")
        super().disable_input()
        os.read(self._stopped, 1)
