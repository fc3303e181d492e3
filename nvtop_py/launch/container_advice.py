"""Says, before a job starts, what will keep the probes in its container from reporting, and the cure."""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence

from nvtop_py.core.files import decoded
from nvtop_py.launch.command_words import name_of
from nvtop_py.launch.docker_client import DockerTarget

_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_MAX_SCRIPT_BYTES = 2**16
_CONTAINER_START = re.compile(
    r"^(?:(?!nvtop.py|\becho\b)[^#\n])*?(?<![\w.-])"
    r"((?:docker|podman) +(?:container +)?(?:run|exec)"
    r"|(?:apptainer|singularity) +(?:exec|run)|enroot +start)\b",
    re.MULTILINE,
)


def script_advice(command: Sequence[str]) -> str | None:
    """For a shell script that starts a container, whose command line we cannot change."""
    name, text = _script_of(command)
    if not (start := _CONTAINER_START.search(text)):
        return None
    line = text.count("\n", 0, start.start(1)) + 1
    return f"put 'nvtop-py wrap --' before '{start[1]}' in line {line} of {name}"


def _script_of(command: Sequence[str]) -> tuple[str, str]:
    """Gives the name and text of the shell script that a command runs. Without one, the text is empty."""
    by_shell = name_of(command[0]) in _SHELLS
    name = next((word for word in command[1:] if not word.startswith("-")), "") if by_shell else command[0]
    if by_shell and any(re.fullmatch(r"-\w*c", word) for word in command[1:3]):
        return "the script", name
    path = name if by_shell else shutil.which(name) or ""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):  # reading a pipe would take the script from the shell
            with open(path, "rb") as file:
                head = file.read(_MAX_SCRIPT_BYTES)
            if by_shell or re.match(rb"#!.*sh\b", head):
                return name, decoded(head)
    return name, ""


def locked_out_advice(client: str, target: DockerTarget) -> str | None:
    """The probes write to a private folder, which only its owner and the container's root can open."""
    uid = os.geteuid()
    rootless = name_of(client) == "podman" and uid != 0 and "CONTAINER_HOST" not in os.environ
    is_caller = target.user == str(uid) and (target.keeps_id or not rootless)
    if target.user in ("", "0", "root") or is_caller:
        return None
    unless = "" if target.user.isdecimal() else ", unless that has your uid"
    cure = f"{'--userns=keep-id ' * rootless}--user {uid}"
    return (
        f"the container runs as user {target.user}, who may not write to the probes' folder{unless};"
        f" give it {cure}, or --user 0"
    )
