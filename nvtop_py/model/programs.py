"""The short name of a command, the same in collector and viewer."""

import re
from collections.abc import Sequence

_INTERPRETER = re.compile(r"(python|pypy|julia|Rscript|perl|bash|sh)[\d.]*t?")
_OPTIONS_WITH_VALUE = ("-X", "-W")
_RUNNERS = ("mpi4py", "mpi4py.run", "cProfile")  # modules that only run the script after them
# The ranks of one job differ in their titles: VLLM::Worker_TP3, and ray::Actor.method for a moment.
_WORKER_DETAIL = re.compile(r"(_[A-Z]+\d+)+$|\.\w+$")


def program_name(command: Sequence[str]) -> str:
    """Returns what people call a command: the script or module rather than its interpreter."""
    # A process that sets its own title leaves one word with spaces in it.
    words = iter(command[0].split() if len(command) == 1 and not command[0].startswith("/") else command)
    program = next(words, "").rpartition("/")[2]
    if _INTERPRETER.fullmatch(program):
        for word in words:
            if word == "-c":
                break
            if word in _OPTIONS_WITH_VALUE:
                next(words, None)
            elif not word.startswith("-") and word not in _RUNNERS:
                return word.rpartition("/")[2] or program
    return _WORKER_DETAIL.sub("", program) if "::" in program else program
