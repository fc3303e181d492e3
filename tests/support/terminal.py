"""A real pseudo-terminal, with pyte as the screen behind it."""

import contextlib
import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import time

import pyte

KEYS = {
    "up": "\x1b[A", "down": "\x1b[B", "right": "\x1b[C", "left": "\x1b[D", "pagedown": "\x1b[6~",
    "end": "\x1b[F", "enter": "\r", "escape": "\x1b", "space": " ", "tab": "\t",
    "ctrl+c": "\x03", "ctrl+p": "\x10", "ctrl+z": "\x1a",
}  # fmt: skip


class _Screen(pyte.Screen):
    def report_device_status(self, *args, **kwargs):
        """Textual asks in a private form that pyte does not take."""


class Terminal:
    """Runs a command as the leader of a session on a new terminal. Use it in a `with`."""

    def __init__(self, command, size=(120, 40), env=None, **popen):
        self.output = b""
        self.screen = _Screen(*size)
        self._stream = pyte.ByteStream(self.screen)
        self.master, self.slave = pty.openpty()
        self.resize(*size)
        self.modes_before = termios.tcgetattr(self.slave)
        ambient = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
        self.process = subprocess.Popen(
            command,
            env={
                **ambient,
                "TERM": "xterm-256color",
                "COLORTERM": "truecolor",
                "LANG": "C.UTF-8",
                **(env or {}),
            },
            start_new_session=True,
            preexec_fn=self._log_in,
            **{"stdin": self.slave, "stdout": self.slave, "stderr": self.slave, **popen},
        )

    def _log_in(self):
        fcntl.ioctl(self.slave, termios.TIOCSCTTY, 0)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):  # ignored under `nohup make test &`
            signal.signal(number, signal.SIG_DFL)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process.poll() is None:
            self.process.terminate()
            with contextlib.suppress(AssertionError):
                self.wait_exit(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def press(self, *keys):
        """Once the program has taken the terminal out of line mode, if it shows a screen."""
        if self.output.rfind(b"\x1b[?1049h") > self.output.rfind(b"\x1b[?1049l"):
            self.wait_for(lambda _: not termios.tcgetattr(self.slave)[3] & termios.ICANON)
        for key in keys:
            os.write(self.master, KEYS.get(key, key).encode())
            self.pump(0.3 if key == "escape" else 0.05)

    def read(self, timeout_s):
        """The next output, which the screen does not see."""
        ready = select.select([self.master], [], [], max(timeout_s, 0))[0]
        return os.read(self.master, 1 << 16) if ready else b""

    def pump(self, seconds):
        deadline = time.monotonic() + seconds
        while data := self.read(deadline - time.monotonic()):
            self.output += data
            self._stream.feed(data)
            if time.monotonic() > deadline + 1:  # output that is waiting is the rest of a frame, or a flood
                break

    @property
    def text(self):
        rows, columns = range(self.screen.lines), range(self.screen.columns)
        return "\n".join("".join(self.screen.buffer[y][x].data for x in columns) for y in rows)

    def wait_for(self, wanted, timeout_s=40):
        """Wait until the screen has some text, or until a function of the screen's text is true."""
        deadline = time.monotonic() + timeout_s
        while not (wanted(self.text) if callable(wanted) else wanted in self.text):
            assert time.monotonic() < deadline, f"never saw {wanted!r} in:\n{self.text}"
            self.pump(0.1)
        return self.text

    def wait_until_watched(self, seconds):
        """A busy machine may draw no frame in that very second."""
        clock = re.compile(r"watched 00:(\d\d):(\d\d)")
        self.wait_for(lambda text: (at := clock.search(text)) and 60 * int(at[1]) + int(at[2]) >= seconds)

    def wait_exit(self, timeout_s=60):
        self.wait_for(lambda _: self.process.poll() is not None, timeout_s)
        self.pump(0.1)
        return self.process.returncode

    @property
    def restored(self):
        """The modes are as they were, the alternate screen is left and the cursor shows."""
        last = self.output.rfind
        return (
            termios.tcgetattr(self.slave) == self.modes_before
            and last(b"\x1b[?1049l") >= last(b"\x1b[?1049h")
            and last(b"\x1b[?25h") >= last(b"\x1b[?25l")
        )
