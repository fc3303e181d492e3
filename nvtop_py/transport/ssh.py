"""A collector on another node, through the user's own ssh or a command that stands in for it."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence

from nvtop_py.collectors.options import Options
from nvtop_py.collectors.probes import FOLDER_VARIABLE
from nvtop_py.core.errors import UserError
from nvtop_py.transport.channel import Channel, Outcome, Route, Watch
from nvtop_py.transport.child import Child, ChildChannel, how_it_ended
from nvtop_py.transport.local import collect_words

# No terminal, which would rewrite the stream; no prompt; and no forwarding that ~/.ssh/config may ask for.
SSH_OPTIONS = (
    "-T", "-x", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "-o", "ServerAliveInterval=5",
    "-o", "ClearAllForwardings=yes", "-o", "RemoteCommand=none",
)  # fmt: skip
NOT_INSTALLED = "nvtop-py is not installed there; install it, or give its path with --remote-command"
# A Python from an environment module needs its two search paths, and the probe folder must be the job's.
# There is no newline or '!' here, which csh would not pass on.
_FIND_AND_START = (
    "cd /; python=$1 package=$2 modules=$3 libraries=$4; "
    f'[ -n "$5" ] && export {FOLDER_VARIABLE}="$5"; shift 5; '
    'if [ -x "$python" ] && [ -d "$package" ]; then '
    'exec env ${modules:+"PYTHONPATH=$modules"} ${libraries:+"LD_LIBRARY_PATH=$libraries"} '
    '"$python" -m nvtop_py "$@"; fi; PATH=$PATH:$HOME/.local/bin; exec nvtop-py "$@"'
)
_CONTAINER_TOOLS = ("docker", "podman", "nerdctl", "kubectl", "oc")


def collector_line(options: Options, remote_command: str | None) -> list[str]:
    """Returns the words that start a collector on a node.

    By default that is this very installation, which a shared file system has at the same path, and
    otherwise whichever is on the node's PATH.
    """
    if remote_command:
        return [*_words(remote_command, "--remote-command"), *collect_words(options)]
    package = os.path.dirname(os.path.dirname(__file__))
    settings = [os.environ.get(name, "") for name in ("PYTHONPATH", "LD_LIBRARY_PATH", FOLDER_VARIABLE)]
    return ["sh", "-c", _FIND_AND_START, "sh", sys.executable, package, *settings, *collect_words(options)]


def _words(text: str, flag: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(f"{flag} {text}: {str(error).lower()}", 2) from None
    if not words:
        raise UserError(f"{flag} needs a command", 2)
    return words


def ssh_route(host: str, remote_command: str | None) -> Route:
    return _route(host, ["ssh", *SSH_OPTIONS, "--", host], remote_command)


def check_via_program(template: str) -> None:
    program = _words(template, "--via")[0]
    if "{host}" not in program and not shutil.which(program):
        raise UserError(f"--via: cannot run '{program}'; it is not on PATH, or not executable", 2)


def via_routes(template: str, hosts: Sequence[str], remote_command: str | None) -> list[Route]:
    words = _words(template, "--via")
    in_container = any(os.path.basename(word) in _CONTAINER_TOOLS for word in words) and "exec" in words
    if in_container and not {"-i", "--interactive", "--stdin", "-it", "-ti"} & set(words):
        # Without an input to close, a collector in a container would outlive its viewer.
        words.insert(words.index("exec") + 1, "-i")
    if not hosts and "{host}" in template:
        raise UserError("--via has {host} in it, so name the hosts with -H", 2)
    if len(hosts) > 1 and "{host}" not in template:
        raise UserError("--via would reach the same place for every host; put {host} in it", 2)
    hosts = hosts or [next(word for word in reversed(["via", *words]) if not word.startswith("-"))]
    return [_route(host, [word.replace("{host}", host) for word in words], remote_command) for host in hosts]


def _route(host: str, prefix: list[str], remote_command: str | None) -> Route:
    # ssh joins its words and hands them to a shell. Others, such as docker exec, run them as they are.
    by_shell = any(os.path.basename(word) in ("ssh", "rsh", "autossh") for word in prefix)
    if remote_command and not by_shell:
        _words(remote_command, "--remote-command")

    def open_channel(_: Sequence[str], options: Options, watch: Watch) -> Channel:
        if not by_shell:
            line = collector_line(options, remote_command)
        elif remote_command:  # as typed, so that it may be 'module load nvtop-py && nvtop-py'
            line = [f"{remote_command} {shlex.join(collect_words(options))}"]
        else:
            line = [f"exec {shlex.join(collector_line(options, None))}"]
        # With DISPLAY set and no terminal, ssh would ask for a password in a window.
        child = Child([*prefix, *line], watch, environment={**os.environ, "SSH_ASKPASS_REQUIRE": "never"})
        return ChildChannel(host, child, lambda status, stderr: explain(host, status, stderr))

    return Route((host,), open_channel)


def explain(host: str, status: int | None, stderr: str) -> Outcome:
    """Returns the cause and a remedy, from what ssh or the node's shell printed."""
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    last = lines[-1] if lines else ""
    if status == 255:
        if "Permission denied (" in last and ("password" in last or "keyboard-interactive" in last):
            remedy = f"add a key with 'ssh-copy-id {host}', or log in first with ssh's ControlMaster"
            return Outcome(f"ssh would prompt for a password; {remedy}", refused=True)
        if "Permission denied" in last or "Too many authentication failures" in stderr:
            return Outcome(f"ssh key refused; check that 'ssh {host}' works, and ssh-add -l", refused=True)
        if "pam_slurm_adopt" in stderr:
            return Outcome("ssh is allowed only while you have a job on that node; try --job", refused=True)
        if "IDENTIFICATION HAS CHANGED" in stderr:
            return Outcome(f"its ssh host key has changed; 'ssh {host}' says more", refused=True)
        if "Host key verification failed" in stderr:
            return Outcome(f"its ssh host key is not known; run 'ssh {host}' once to accept it")
        return Outcome(
            last[:300] if last.startswith("ssh") else "the connection or its collector was cut off"
        )
    missing = ("not found", "No such file", "No module named nvtop_py")
    if status == 127 or (status and any(words in last for words in missing) and "nvtop" in last):
        return Outcome(f"{NOT_INSTALLED} ({last[:200]})" if last else NOT_INSTALLED)
    if status == 2 and "unrecognized arguments" in last:
        unknown = last.partition("arguments: ")[2].partition(";")[0]
        return Outcome(f"its nvtop-py does not know {unknown[:100]}; update nvtop-py on that node")
    return how_it_ended(status, stderr)
