"""What a `docker run` or `docker exec` would do without us, from its flags and from asking its engine."""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from nvtop_py.core.files import decoded
from nvtop_py.launch.command_words import CONTAINER_RUNTIMES, name_of
from nvtop_py.launch.environment import PROBE_VARIABLES

# Docker's long flags that take no value, then Podman's own; the short ones are -d, -i, -q, -t and -P.
_SWITCHES = (
    "--detach", "--disable-content-trust", "--init", "--interactive", "--no-healthcheck",
    "--oom-kill-disable", "--privileged", "--publish-all", "--quiet", "--read-only", "--rm", "--sig-proxy",
    "--tty", "--use-api-socket",
    "--env-host", "--http-proxy", "--no-hosts", "--passwd", "--read-only-tmpfs", "--replace", "--rmi",
    "--rootfs", "--tls-verify", "--unsetenv-all",
)  # fmt: skip
_TIMEOUT_S = 10


class _Config(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    user: str = ""


class _Mount(msgspec.Struct, rename="pascal"):
    source: str = ""
    destination: str = ""


class _Inspected(msgspec.Struct, rename="pascal"):
    config: _Config = msgspec.field(default_factory=_Config)
    mounts: list[_Mount] | None = None


class DockerTarget(NamedTuple):
    """The image that is run, or the container that is entered."""

    name: str
    settings: dict[str, str]  # its own values of the probes' variables, which our --env must keep
    user: str  # a name or a number; empty for root
    keeps_id: bool  # rootless Podman maps the caller to the same uid inside
    mounts: dict[str, str]  # of a running container: the folder inside, by the folder outside


def docker_target(client: Sequence[str], verb: str, options: Sequence[str]) -> DockerTarget:
    """`client` and `options` are the words before and after the verb."""
    flags, name = _flags_and_name(options)
    found = _inspect(client, "image" if verb == "run" else "container", name)
    settings, user = list(found.config.env or ()), found.config.user
    for flag, value in flags:
        if flag == "--env-file" and os.path.isfile(value):
            with contextlib.suppress(OSError), open(value, "rb") as file:
                settings += map(str.strip, decoded(file.read()).splitlines())
        user = value if flag in ("--user", "-u") else user
    pairs = (setting.partition("=") for setting in settings)
    return DockerTarget(
        name,
        {name: value for name, _, value in pairs if name in PROBE_VARIABLES and value},
        user.partition(":")[0],
        any(flag == "--userns" and value.startswith("keep-id") for flag, value in flags),
        {mount.source: mount.destination for mount in found.mounts or ()},
    )


def _flags_and_name(options: Sequence[str]) -> tuple[list[tuple[str, str]], str]:
    flags: list[tuple[str, str]] = []
    words = iter(options)
    for word in words:
        if not word.startswith("-"):
            return flags, word
        flag, equals, value = word.partition("=")
        valued = flag not in _SWITCHES if word.startswith("--") else len(word.lstrip("-diqtP")) == 1
        flags.append((flag, next(words, "") if valued and not equals else value))
    return flags, ""


def _inspect(client: Sequence[str], kind: str, name: str) -> _Inspected:
    # Only a plain client is asked: no sudo that may prompt, and no launcher that would start a job.
    if name and name_of(client[0]) in CONTAINER_RUNTIMES:
        with contextlib.suppress(OSError, IndexError, msgspec.MsgspecError, subprocess.SubprocessError):
            answer = subprocess.check_output(
                [*(word for word in client if word != "container"), kind, "inspect", name],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_TIMEOUT_S,
            )
            return msgspec.json.decode(answer, type=list[_Inspected])[0]
    return _Inspected()
