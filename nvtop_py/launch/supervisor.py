"""Relays between the terminal and a job. While the screen is up, the job's output goes to the spool."""

import contextlib
import os
import signal
import termios
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

from nvtop_py.core.errors import UserError
from nvtop_py.core.polling import ready
from nvtop_py.core.wording import memory
from nvtop_py.launch.children import PASSED_ON, TERMINAL_SIGNALS, read_some, say, unblock_signals
from nvtop_py.launch.pty_job import PtyJob
from nvtop_py.launch.recorder_process import RecorderProcess
from nvtop_py.launch.screen_child import Screen, ScreenChild
from nvtop_py.launch.spool import Spool
from nvtop_py.launch.standby import start_standby
from nvtop_py.launch.terminal import Terminal

_CHUNK_BYTES = 16384
_LINGER_S = 0.3  # how long output may trail the job's end, as from a `tee` in its script
_TAIL_BYTES = 2**20  # Ctrl-C, once the job has ended, skips all of a long backlog but this


class Supervisor:
    def __init__(self, terminal: Terminal, recorder: RecorderProcess) -> None:
        """Takes a terminal for the job and a spool, or raises OSError."""
        self._terminal = terminal
        self._recorder = recorder
        self._spool = Spool()
        self._job = PtyJob(terminal)
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._screen: ScreenChild | None = None
        self._standby = 0  # its pid
        self._typed = b""  # keys that the job's terminal has had no room for
        self._job_writes = self._terminal_reads = True
        self._suspension_asked = False

    def start(self, exec_job: Callable[[], NoReturn]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        self._start_standby()
        self._job.start(exec_job)
        self._recorder.job_started()
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        for number in (*PASSED_ON, signal.SIGTSTP, signal.SIGWINCH, signal.SIGCHLD, signal.SIGCONT):
            signal.signal(number, self._on_signal)
        unblock_signals()

    def open_screen(self, screen: Screen) -> None:
        try:
            self._spool.start_filling(self._job.master)
            self._screen = ScreenChild(screen, self._terminal, self._spool)
        except (UserError, OSError) as error:
            self._spool.stop_filling()
            say(f"no screen: {error}")

    def follow(self) -> int:
        """Until the job has ended and all its output is on the terminal."""
        try:
            while self._job.status is None:
                self._step()
            self._recorder.job_ended(self._job.status)
            self._close_screen()
            self._take_last_output()
            while self._spool:
                self._step()
        finally:
            self._close_screen()
            self._terminal.restore()
        if self._standby and not self._job_writes:
            os.kill(self._standby, signal.SIGKILL)
            os.waitpid(self._standby, 0)
        return self._job.status

    def _on_signal(self, number: int, _: object) -> None:
        if number in PASSED_ON:
            self._recorder.got_signal(number)
        # Passed on here rather than in the loop, which a terminal that does not read can hold up.
        if number in TERMINAL_SIGNALS:
            self._job.signal_group(number)
        elif number in PASSED_ON:
            self._job.signal(number)
        elif number == signal.SIGWINCH:
            self._terminal.copy_size(self._job.master)
        elif number == signal.SIGTSTP:
            self._suspension_asked = True
        elif number == signal.SIGCONT:
            self._terminal.raw = False  # a shell has had the terminal meanwhile

    def _step(self) -> None:
        job, terminal = self._job, self._terminal
        if self._suspension_asked:
            job.signal_group(signal.SIGTSTP)
            self._suspend()
        if self._screen and (self._spool.filler_has_ended() or self._screen.status() is not None):
            self._close_screen()
        relaying = self._screen is None
        attended = relaying and self._terminal_reads and terminal.foreground
        if attended and not terminal.raw:
            terminal.make_raw()
        running = job.status is None
        reads = {
            self._woken: True,
            job.reports: running,
            job.master: running and self._job_writes and relaying and not self._spool,
            terminal.descriptor: attended and not (running and self._typed),
        }
        writes = {
            terminal.descriptor: relaying and bool(self._spool),
            job.master: running and bool(self._typed),
        }
        # No signal tells a process that runs in the background that it has been brought forward.
        timeout_s = 0.5 if relaying and not attended else None
        readable, writable = ready(_wanted(reads), _wanted(writes), timeout_s)
        if self._woken in readable:
            os.read(self._woken, 4096)
        if job.master in readable:
            self._take_output()
        if terminal.descriptor in writable:
            self._deliver_output()
        if terminal.descriptor in readable:
            self._take_keys()
        if job.master in writable:
            self._deliver_keys()
        if job.reports in readable:
            job.take_report()
            if job.status is None and relaying and job.stopped:
                self._suspend()

    def _take_output(self) -> None:
        if (data := read_some(self._job.master, _CHUNK_BYTES)) is not None:
            self._job_writes = bool(data)  # or the last holder of the job's terminal has closed it
            self._spool.hold(data)

    def _take_last_output(self) -> None:
        deadline_s = time.monotonic() + _LINGER_S
        while self._job_writes and (left_s := deadline_s - time.monotonic()) > 0:
            ready([self._job.master], [], left_s)
            self._take_output()

    def _deliver_output(self) -> None:
        try:
            self._spool.drop(os.write(self._terminal.descriptor, self._spool.peek(_CHUNK_BYTES)))
        except BlockingIOError:
            pass
        except OSError:  # it has hung up, and a job that outlives that must not block
            self._spool.drop(len(self._spool))

    def _take_keys(self) -> None:
        if (typed := read_some(self._terminal.descriptor, 1024)) is None:
            return
        self._typed, self._terminal_reads = typed, bool(typed)
        if self._terminal.modes[6][termios.VINTR] not in self._typed:
            return
        if self._job.status is None:
            self._recorder.got_signal(signal.SIGINT)
        elif (skipped := len(self._spool) - _TAIL_BYTES) > 0:
            self._spool.drop(skipped)
            self._spool.hold(f"\r\nnvtop-py: Ctrl-C skipped {memory(skipped)} of output\r\n".encode())

    def _deliver_keys(self) -> None:
        try:
            self._typed = self._typed[os.write(self._job.master, self._typed) :]
        except BlockingIOError:
            pass
        except OSError:
            self._typed = b""

    def _close_screen(self, gently: bool = True) -> None:
        screen, self._screen = self._screen, None
        if screen is None:
            return
        died = screen.status()
        screen.close(gently)
        self._spool.stop_filling()
        if screen.status() != 0 and self._terminal.foreground:
            self._terminal.clear_up_after_screen()
        self._terminal.restore()
        if self._job.status is None and (died or self._spool.problem):
            cause = f"it ended with status {died}" if died else self._spool.problem
            say(f"the screen has closed, since {cause}; the job carries on")

    def _suspend(self) -> None:
        """Stop along with the job, so that the shell sees Ctrl-Z work, and wake it when we are woken."""
        if self._screen:
            self._screen.await_stop()
        self._terminal.restore()
        # `bg` wakes the screen as well, and its touching the terminal would stop our whole group again.
        handlers = {
            number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGTTOU, signal.SIGTTIN)
        }
        handlers[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(0, signal.SIGTSTP)
        self._suspension_asked = False
        if not self._terminal.foreground:
            self._close_screen(gently=False)
        elif self._screen:
            self._screen.resume()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        self._terminal.copy_size(self._job.master)
        self._job.signal_group(signal.SIGCONT)

    def _start_standby(self) -> None:
        """The job outlives a `run` that is killed, and what it leaves in the background can still print."""
        spool, terminal = self._spool, self._terminal.descriptor
        with contextlib.suppress(UserError, OSError):
            self._standby, _ = start_standby(
                self._job.master, terminal, spool.descriptor, first=lambda: spool.deliver_rest(terminal)
            )


def _wanted(descriptors: Mapping[int, bool]) -> list[int]:
    return [descriptor for descriptor, wanted in descriptors.items() if wanted]
