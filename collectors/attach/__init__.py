"""Loads the CUDA probe into a process that is already running. Start at `procedure.py`."""

RESTART = "start it with `nvtop-py run`"


class Refusal(Exception):
    """The cause and the cure, as the rest of a sentence that begins with the process."""
