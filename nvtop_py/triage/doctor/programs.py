"""Runs another program with a timeout, and returns its output."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

TIMEOUT_S = 20.0


class Output(NamedTuple):
    succeeded: bool
    text: str  # both streams, or why there is nothing

    @property
    def last_line(self) -> str:
        return (self.text.strip() or "it printed nothing").splitlines()[-1].strip()[:300]


def output_of(
    command: Sequence[str], variables: Mapping[str, str] | None = None, scratch_variables: Sequence[str] = ()
) -> Output:
    """It runs in a scratch folder, which `scratch_variables` name too, so that it leaves nothing behind."""
    try:
        # Not a pipe, which a child of its own could hold open.
        with tempfile.TemporaryDirectory(prefix="nvtop-py-") as scratch, tempfile.TemporaryFile() as printed:
            environment = {
                **os.environ,
                **(variables or {}),
                **dict.fromkeys(("TMPDIR", *scratch_variables), scratch),
            }
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
                cwd=scratch,
                env=environment,
                start_new_session=True,
            )
            try:
                status = process.wait(TIMEOUT_S)
            finally:
                if process.returncode is None:
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
            printed.seek(0)
            text = printed.read(2**22).decode(errors="replace")
    except subprocess.TimeoutExpired:
        return Output(False, f"it gave no answer in {TIMEOUT_S:g} s")
    except OSError as error:
        return Output(False, f"it does not start: {error.strerror}")
    return Output(status == 0, f"{text}\nit was killed by signal {-status}" if status < 0 else text)
