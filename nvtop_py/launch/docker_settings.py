"""What a `docker run` would load into its container without us, which our --env must keep."""

import contextlib
import json
import os
import subprocess
from collections.abc import Sequence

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
_TIMEOUT_S = 3


def docker_settings(client: Sequence[str], options: Sequence[str]) -> dict[str, str]:
    """From the image and --env-file. `client` and `options` are the words before and after `run`."""
    settings: list[str] = []
    words = iter(options)
    for word in words:
        if not word.startswith("-"):
            settings[:0] = _image_settings(client, word)
            break
        flag, equals, value = word.partition("=")
        valued = flag not in _SWITCHES if word.startswith("--") else len(word.lstrip("-diqtP")) == 1
        value = next(words, "") if valued and not equals else value
        if flag == "--env-file" and os.path.isfile(value):
            with contextlib.suppress(OSError), open(value, "rb") as file:
                settings += map(str.strip, decoded(file.read()).splitlines())
    pairs = (setting.partition("=") for setting in settings)
    return {name: value for name, _, value in pairs if name in PROBE_VARIABLES and value}


def _image_settings(client: Sequence[str], image: str) -> list[str]:
    # Only a plain client is asked: no sudo that may prompt, and no launcher that would start a job.
    if name_of(client[0]) not in CONTAINER_RUNTIMES:
        return []
    question = ["image", "inspect", "--format", "{{json .Config.Env}}", image]
    try:
        answer = subprocess.check_output(
            [*(word for word in client if word != "container"), *question],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_TIMEOUT_S,
        )
        return [str(setting) for setting in json.loads(answer)]
    except (OSError, ValueError, TypeError, subprocess.SubprocessError):
        return []
