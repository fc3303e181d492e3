"""Sampled processes, written down by hand."""

from nvtop_py.model.stacks import Frame, ProcessStacks, Progress, Stack

ALLREDUCE = "MPI_Allreduce < step:88 < main:9"


def frames(text):
    """From 'MPI_Recv < step:88 < main:9'. A frame without a line is a library's, and may have an @file."""
    found = []
    for word in text.split(" < "):
        function, _, line = word.partition(":")
        function, _, file = function.partition("@")
        found.append(Frame(function, "/src/app.c", int(line)) if line else Frame(function, file, None, True))
    return tuple(found)


def sampled(*stacks, python=(), queued=0.0, cpu=1.0, children_cpu=0.0, io_bytes=0, still_s=4.0, **fields):
    """A stack is (text, share, activity) and maybe a file; a Python one is (text, share)."""
    native = sorted((Stack(frames(text), *rest) for text, *rest in stacks), key=lambda stack: -stack.share)
    activities = {}
    for stack in native:
        activities[stack.activity] = activities.get(stack.activity, 0) + stack.share * (1 - queued)
    asleep = sum(activities.get(name, 0) for name in ("blocked", "file-io", "input"))
    defaults = {
        "pid": 100,
        "program": "app",
        "seconds": 4.0,
        "on_core": 1 - queued - asleep,
        "queued": queued,
        "activities": activities,
        "native": tuple(native),
        "python": tuple(Stack(frames(text), share) for text, share in python),
        "since": Progress(1000 - still_s, 0, 0, 0),
        "until": Progress(1000, int(1000 * cpu * still_s), int(1000 * children_cpu * still_s), io_bytes),
        "standing": len(python or native) == 1,
    }
    return ProcessStacks(**defaults | fields)
