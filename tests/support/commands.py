"""Runs `nvtop-py` as a process. For one that needs a screen, see terminal.py."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stdout

from nvtop_py.cli.main import main

NVTOP_PY = [sys.executable, "-m", "nvtop_py"]


def nvtop_py(*words, status=0, **options):
    """Run it to its end. It must exit with `status`, and without a traceback."""
    result = subprocess.run(
        [*NVTOP_PY, *map(str, words)], capture_output=True, text=True, timeout=200, **options
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def status_json(*flags, inside=(), **options):
    """`inside` is a command to run it under, such as one that enters a namespace."""
    result = subprocess.run(
        [*inside, *NVTOP_PY, "status", "--json", *flags], capture_output=True, text=True, **options
    )
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def report_text(path, *flags):
    """The command's output, made in this process: its imports cost ten times what a short report does."""
    with redirect_stdout(io.StringIO()) as output:
        assert main(["report", str(path), *map(str, flags)]) == 0
    return output.getvalue()


def report(path, *flags):
    return json.loads(report_text(path, "--json", *flags))
