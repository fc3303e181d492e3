"""A job that reports each signal and line of input. It ends on 'exit N', or with 0 when its input does."""

import os
import signal
import sys


def say(text):
    os.write(1, f"{text}\n".encode())


for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGWINCH):
    signal.signal(number, lambda number, _: say(f"got {signal.Signals(number).name}"))
signal.alarm(300)  # it outlives a hang-up, and so would outlive a test that fails
say(f"ready as {os.getpid()}.")
for line in sys.stdin:
    if line.startswith("exit"):
        sys.exit(int(line.split()[1]))
    say(f"size {tuple(os.get_terminal_size())}" if line == "size\n" else f"read <{line.strip()}>")
