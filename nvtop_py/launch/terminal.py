"""The user's terminal, while `run` relays between it and the job."""

import contextlib
import fcntl
import os
import stat
import termios
import tty

# Undoes what a screen switches on: a held frame, the alternate screen, colours, the hidden cursor, mouse
# and focus reports, bracketed paste, the keyboard protocol, size reports, and no wrapping. The cursor is
# saved first because leaving the alternate screen restores it, even if that was never entered.
_RESET = (
    b"\x1b[?2026l\x1b[<u\x1b7\x1b[?1049l\x1b[0m\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l"
    b"\x1b[?1015l\x1b[?1016l\x1b[?1004l\x1b[?2004l\x1b[?2048l\x1b[?7h"
)


class Terminal:
    """Errors are ignored, since the terminal may hang up at any time."""

    def __init__(self, standard: int) -> None:
        writable = fcntl.fcntl(standard, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
        flags = os.O_RDWR | os.O_NOCTTY
        # After su the terminal may be ours to use but not to open.
        self.descriptor = os.dup(standard) if writable else os.open(os.ttyname(standard), flags)
        self.streams = [fd for fd in range(3) if os.isatty(fd) and _device(fd) == _device(standard)]
        self.modes = termios.tcgetattr(self.descriptor)
        self.raw = False

    @property
    def foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self.descriptor) == os.getpgrp()
        except OSError:  # it is not our controlling terminal, so nothing keeps us from it
            return True

    def make_raw(self) -> None:
        """Leave echo, line editing and Ctrl-C to the job's own terminal."""
        with contextlib.suppress(termios.error):
            tty.setraw(self.descriptor, termios.TCSADRAIN)
        self.raw = True

    def restore(self) -> None:
        if self.foreground:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self.descriptor, termios.TCSADRAIN, self.modes)
        self.raw = False

    def clear_up_after_screen(self) -> None:
        with contextlib.suppress(OSError, termios.error):
            os.write(self.descriptor, _RESET)
            termios.tcflush(self.descriptor, termios.TCIFLUSH)  # mouse reports are no input for the job

    def copy_size(self, other: int) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(other, termios.TIOCSWINSZ, fcntl.ioctl(self.descriptor, termios.TIOCGWINSZ, bytes(8)))


def terminal_for_screen() -> Terminal | None:
    """Returns None if there is none, or if it is not ours alone to draw on."""
    try:
        kinds = [os.fstat(standard).st_mode for standard in range(3)]
        standard = next((fd for fd in (1, 2, 0) if os.isatty(fd)), None)
        # Whatever reads a pipe, such as tee or less, wants the terminal as well.
        piped = any(stat.S_ISFIFO(kind) or stat.S_ISSOCK(kind) for kind in kinds[1:])
        if standard is None or piped or os.environ.get("TERM") == "dumb":
            return None
        terminal = Terminal(standard)
    except (OSError, termios.error):
        return None
    return terminal if terminal.foreground else None


def _device(descriptor: int) -> int:
    return os.fstat(descriptor).st_rdev
