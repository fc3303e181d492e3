"""A collector gone wild: after a sound start it sends one kind of message as fast as it can."""

import itertools
import sys
import time

from nvtop_py.model.encoding import encode
from nvtop_py.model.messages import FORMAT, Event, Hello, Layout, Sample
from nvtop_py.model.stacks import Frame, ProcessStacks, Stack, StackLayout


def messages(kind, number):
    if kind == "stacks":
        stack = Stack((Frame(f"function{number}"),) * 50, 1.0)
        return [Layout(stacks=StackLayout((ProcessStacks(number, native=(stack,) * 20),)))]
    events = [Event(kind, time.time(), f"{number} {n}", code=n) for n in range(100) if kind != "samples"]
    return [*events, Sample(time.monotonic(), time.time())]


sys.stdout.buffer.write(encode(Hello(FORMAT, "0", "wild", "boot")) + encode(Layout()))
for number in itertools.count(1):
    sys.stdout.buffer.write(b"".join(map(encode, messages(sys.argv[1], number))))
