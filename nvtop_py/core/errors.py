"""The one exception that reaches the user: as a line of text, or raised by the Python API."""

import os


class UserError(Exception):
    """Something the user can mend. The message names the cause and the way out."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def discard_output() -> None:
    """Call this after a write to standard output has failed, or Python complains again when it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
