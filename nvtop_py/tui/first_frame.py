"""Puts the first sample on the screen while Textual is still to be imported, which takes as long again."""

import os
import shutil
import signal
import sys
import time
from types import TracebackType

from rich.color import ColorSystem

from nvtop_py.core.polling import readable
from nvtop_py.core.settings import Theme
from nvtop_py.tui.viewer import Viewer
from nvtop_py.widgets.base.palette import Palette

ENDING_SIGNALS = (
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
)
SAMPLE_TIMEOUT_S = 0.3
_ENTER, _LEAVE = "\x1b[?1049h", "\x1b[?1049l"


class AlternateScreen:
    """Follows which of the terminal's two screens shows, and leaves the alternate one on the way out."""

    def __init__(self) -> None:
        self.showing = False
        self.signals: list[int] = []  # those that have asked us to end before Textual could take them

    def __enter__(self) -> "AlternateScreen":
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        if self.showing:
            _write(_LEAVE)

    def changed_by(self, output: str) -> bool:
        """Returns False if it would be entered a second time, wiping the frame and the saved cursor."""
        if output not in (_ENTER, _LEAVE):
            return True
        was, self.showing = self.showing, output == _ENTER
        return was != self.showing

    def paint(self, viewer: Viewer, look: Theme) -> None:
        """Does nothing in the background, or if no sample comes soon."""
        if not _in_foreground() or not _await_sample(viewer):
            return
        # A handler that raised would be lost whenever it ran in a finalizer, and imports run many.
        for number in ENDING_SIGNALS:
            signal.signal(number, lambda number, _: self.signals.append(number))
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)  # until Textual can restore the terminal for it
        viewer.update()
        lines = viewer.lines(*shutil.get_terminal_size())
        self.showing = True
        _write(_ENTER + Palette(look, _color_system()).escaped(dict(enumerate(lines))))


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(1) == os.getpgrp()
    except OSError:
        return False


def _color_system() -> ColorSystem:
    if os.environ.get("COLORTERM") in ("truecolor", "24bit"):
        return ColorSystem.TRUECOLOR
    return ColorSystem.EIGHT_BIT if "256" in os.environ.get("TERM", "") else ColorSystem.STANDARD


def _await_sample(viewer: Viewer) -> bool:
    deadline_s, descriptor = time.monotonic() + SAMPLE_TIMEOUT_S, viewer.player.fileno()
    while True:
        viewer.player.poll()
        left_s = deadline_s - time.monotonic()
        if viewer.node.samples or descriptor is None or left_s <= 0:
            return viewer.node.samples > 0
        readable([descriptor], left_s)
