"""`--nccl-log`: has NCCL log to a private folder, unless the user has settings of their own for its log."""

import contextlib
import datetime
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from nvtop_py.collectors.processes.settings import nccl_files
from nvtop_py.launch.children import say
from nvtop_py.launch.command_words import CONTAINER_RUNTIMES, index_of

KEPT_DAYS = 7
_PREFIX = "NCCL_DEBUG"


def log_variables(command: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables to add to the job's. If there are none, the user has been told why."""
    obstacle = _obstacle(command, environment)
    if not obstacle:
        try:
            folder = str(_todays_folder()).replace("%", "%%")
            return {
                "NCCL_DEBUG": "INFO",
                "NCCL_DEBUG_SUBSYS": "INIT",
                "NCCL_DEBUG_FILE": f"{folder}/%h.%p.log",
            }
        except OSError as error:
            obstacle = f"cannot make {error.filename}: {error.strerror}"
    say(f"--nccl-log is ignored: {obstacle}. A log in your own NCCL_DEBUG_FILE is still read")
    return {}


def _obstacle(command: Sequence[str], environment: Mapping[str, str]) -> str | None:
    files = nccl_files(os.getpid(), os.getuid(), environment, os.path.expanduser("~"))
    for place, settings in {"the environment": environment, **files}.items():
        if name := next((name for name in settings if name.startswith(_PREFIX)), None):
            return f"{name} is set in {place}"
    if any(re.search(rf"{_PREFIX}\w*(=|$)", word) for word in command):
        return f"the command sets {_PREFIX}"
    # If NCCL cannot open its file, it writes the whole log into the job's output.
    if index_of(command, CONTAINER_RUNTIMES) is not None or "--container-image" in " ".join(command):
        return "the job's container would not have the folder"
    return None


def _todays_folder() -> Path:
    """Makes today's folder under the home folder, which a cluster's nodes share, and removes old ones."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    logs, today = cache / "nvtop-py" / "nccl-logs", datetime.date.today()
    logs.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (logs / str(today)).mkdir(mode=0o700)
        for folder in logs.glob("????-??-??"):
            if folder.name < str(today - datetime.timedelta(KEPT_DAYS)):
                shutil.rmtree(folder, ignore_errors=True)
    return logs / str(today)
