"""Asks which signal a process or rank is to get. The shell then checks and confirms it."""

import signal

from nvtop_py.widgets.base.pane import Shell


def ask_signal(shell: Shell, who: str, *, node: str, pid: int, start_ticks: int) -> None:
    def answered(text: str) -> None:
        if number := _signal_named(text):
            shell.signal(node, pid, start_ticks, number)
        else:
            shell.notify(f"'{text}' is no signal; try TERM, INT, KILL, USR1, STOP or CONT.")

    shell.ask(f"signal for {who} (Enter: TERM)", "", answered)


def _signal_named(text: str) -> int | None:
    name = text.strip().lstrip("-").upper().removeprefix("SIG") or "TERM"
    return next((known for known in signal.Signals if name in (known.name[3:], str(known.value))), None)
