"""Gets the probes into a container, or says which flags would. The image needs no Python."""

import contextlib
import os
import shlex
import stat
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from nvtop_py.collectors.probes import FOLDER_VARIABLE, make_probe_folder, probe_folder, probe_path
from nvtop_py.collectors.probes.cupti_extra import CUPTI_VARIABLE
from nvtop_py.collectors.processes.job_evidence import RUN_VARIABLE
from nvtop_py.launch.command_words import CONTAINER_RUNTIMES, index_of, leading_options, name_of
from nvtop_py.launch.container_advice import locked_out_advice, script_advice
from nvtop_py.launch.docker_client import docker_target
from nvtop_py.launch.environment import ASAN_OPTIONS, PRELOAD, PROBE_VARIABLES, Probed


class Runtime(NamedTuple):
    verbs: tuple[str, ...]  # the subcommands that start or enter a container; our flags go right after
    mount_flag: str
    mount_form: str
    inherits: bool  # a container gets the caller's environment


_DOCKER = Runtime(("run", "exec"), "--volume", "{source}:{target}:{access}", inherits=False)
_APPTAINER = Runtime(("exec", "run", "shell"), "--bind", "{source}:{target}:{access}", inherits=True)
_ENROOT = Runtime(("start",), "--mount", "{source}:{target}:none:x-create=dir,bind,{access}", inherits=False)
_RUNTIMES = dict(zip(CONTAINER_RUNTIMES, (_DOCKER, _DOCKER, _APPTAINER, _APPTAINER, _ENROOT), strict=True))


class Contained(NamedTuple):
    command: list[str]
    advice: str | None = None  # the probes stay outside, and this says how to get them in
    warning: str | None = None  # the job gets the probes, but they may not reach its ranks or report

    @property
    def remark(self) -> str | None:
        """Returns the line for the user, if there is anything to say."""
        return f"the probes stay outside the container; {self.advice}" if self.advice else self.warning


def into_container(
    command: Sequence[str], environment: Mapping[str, str], probed: Probed, other_nodes: bool
) -> Contained:
    """`environment` is the job's without the probes. A command that starts no container stays as it is.

    A mount whose source is missing on some node ends the job, so with `other_nodes` that is the user's call.
    """
    words = list(command)
    library = probe_path("mpi") or probe_path("cuda")
    if library is None or not probed({}) or _mounts_already(words, str(library.parent)):
        return Contained(words)
    folders = [
        str(library.parent),
        *filter(None, [os.path.dirname(probed(environment).get(CUPTI_VARIABLE, ""))]),
    ]
    if index_of(words, ("srun",)) is not None and any(word.startswith("--container-image") for word in words):
        return Contained(words, _pyxis_advice(words, folders, [*probed({}), RUN_VARIABLE]))
    index = index_of(words, CONTAINER_RUNTIMES)
    if index is None:
        cure = script_advice(words)
        return Contained(words, warning=cure and f"to get the probes into the job's container, {cure}")
    runtime = _RUNTIMES[name_of(words[index])]
    verb = next((at for at in range(index + 1, len(words)) if words[at] in runtime.verbs), None)
    between = [word for word in words[index + 1 : verb] if word != "container"]
    # `docker --context x run` starts a container; `docker compose run` is something else.
    if verb is None or len(leading_options(between)) < len(between):
        return Contained(words)
    start = shlex.join(words[index : verb + 1])
    if any(":" in folder or "," in folder for folder in folders):
        return Contained(words, f"'{start}' cannot mount {folders[0]}; install nvtop-py in a plainer path")
    options = words[verb + 1 :]
    inner = {name: environment[name] for name in PROBE_VARIABLES if runtime.inherits and name in environment}
    if other_nodes and not (runtime is _DOCKER and words[verb] == "exec"):
        flags = [
            *_mount_flags(runtime, folders, None),
            *_env_flags(_inside(inner, environment, probed, folders)),
        ]
        return Contained(words, f"if every node has {folders[0]}, add after '{start}': {shlex.join(flags)}")
    # The container's own /dev/shm would vanish with it, and the last totals with that.
    files = _own_probe_folder()
    mount_flags = _mount_flags(runtime, folders, files)
    needed = [*folders, *filter(None, [files])]
    warning = None
    if runtime is _DOCKER:
        target = docker_target(words[:verb], words[verb], options)
        inner, warning = target.settings, locked_out_advice(words[index], target)
        if words[verb] == "exec":
            if any(target.mounts.get(folder) != _target(folder) for folder in needed):
                return Contained(words, _restart_advice(target.name, f"{words[index]} run", mount_flags))
            mount_flags = []
        elif warning and os.geteuid() == 0:  # root's collector reads the container's own /dev/shm instead
            files, warning, mount_flags = None, None, _mount_flags(runtime, folders, None)
    elif instance := next((word for word in options if word.startswith("instance://")), None):
        if not _instance_has(words[index], instance, needed):
            return Contained(words, _restart_advice(instance, f"{words[index]} instance start", mount_flags))
        mount_flags = []
    values = _inside(inner, environment, probed, folders)
    values |= {FOLDER_VARIABLE: _target(files)} if files else {}
    values |= {RUN_VARIABLE: environment[RUN_VARIABLE]} if RUN_VARIABLE in environment else {}
    options = _with_settings(
        options, environment, lambda name, value: _inside({name: value}, environment, probed, folders)
    )
    return Contained([*words[: verb + 1], *mount_flags, *_env_flags(values), *options], warning=warning)


def _mount_flags(runtime: Runtime, folders: Sequence[str], files: str | None) -> list[str]:
    """The probes' `folders` are mounted read-only, and `files` is where the probes write."""
    mounts = dict.fromkeys(folders, "ro") | ({files: "rw"} if files else {})
    forms = (
        runtime.mount_form.format(source=path, target=_target(path), access=mounts[path]) for path in mounts
    )
    return [word for form in forms for word in (runtime.mount_flag, form)]


def _env_flags(values: Mapping[str, str]) -> list[str]:
    return [word for name, value in values.items() for word in ("--env", f"{name}={value}")]


def _restart_advice(name: str, start: str, mount_flags: Sequence[str]) -> str:
    return (
        f"nothing can be mounted into the running {name}. This command is measured once that was started"
        f" with these flags after '{start}': {shlex.join(mount_flags)}"
    )


def _instance_has(client: str, instance: str, folders: Sequence[str]) -> bool:
    """Asks a running instance of Apptainer whether it sees the folders."""
    tests = [word for folder in folders for word in ("-a", "-d", _target(folder))][1:]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = [client, "exec", instance, "test", *tests]
        return subprocess.run(command, input=b"", capture_output=True, timeout=10).returncode == 0
    return False


def _mounts_already(words: Sequence[str], folder: str) -> bool:
    return any(f"{folder}:" in word for word in words)


def _target(folder: str) -> str:
    """Returns the same path inside, unless LD_PRELOAD could not name it or only root could reach it."""
    plain = " " not in folder and not folder.startswith("/root/")
    return folder if plain else "/nvtop-py" + folder.replace(" ", "_")


def _inside(
    inner: Mapping[str, str], outer: Mapping[str, str], probed: Probed, folders: Sequence[str]
) -> dict[str, str]:
    """Returns the probes' variables for a container that has `inner` already."""
    cupti = {name: outer[name] for name in (CUPTI_VARIABLE,) if name in outer}
    values = {name: value for name, value in probed({**cupti, **inner}).items() if value != inner.get(name)}
    values.pop(ASAN_OPTIONS, None)  # it would replace the image's own
    if values.pop("LD_LIBRARY_PATH", None):  # the way round a space, which `_target` has no need of
        ours = os.listdir(folders[0])
        entries = values[PRELOAD].split(":")
        values[PRELOAD] = ":".join(f"{folders[0]}/{entry}" if entry in ours else entry for entry in entries)
    for folder in folders:
        values = {name: value.replace(f"{folder}/", f"{_target(folder)}/") for name, value in values.items()}
    return values


def _with_settings(
    options: Sequence[str], outer: Mapping[str, str], inside: Callable[[str, str], dict[str, str]]
) -> list[str]:
    """The user's own --env comes after ours and wins, so it must hold the probe as well."""
    changed = list(options)
    for index, (before, word) in enumerate(leading_options(options)):
        flag = next((flag for flag in ("--env=", "-e=", "-e") if word.startswith(flag)), "")
        name, equals, value = word.removeprefix(flag).partition("=")
        if name in PROBE_VARIABLES and (flag or before in ("-e", "--env")):
            # A name alone stands for the caller's value.
            value = value if equals else outer.get(name, "")
            changed[index] = f"{flag}{name}={inside(name, value).get(name, value)}"
    return changed


def _own_probe_folder() -> str | None:
    folder = os.path.abspath(probe_folder())
    if make_probe_folder() is not None:
        return None
    facts = os.lstat(folder)
    # Anyone can make a link of that name in /dev/shm before we do.
    usable = stat.S_ISDIR(facts.st_mode) and facts.st_uid == os.geteuid() and not {":", ","} & set(folder)
    return folder if usable else None


def _pyxis_advice(words: Sequence[str], folders: Sequence[str], names: Sequence[str]) -> str:
    """srun keeps only the last of a repeated flag, so these hold what the user's own have."""
    lists = {
        "--container-mounts": [f"{folder}:{folder}:ro" for folder in folders],
        "--container-env": [*names],
    }
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        if flag in lists:
            lists[flag].insert(0, value if equals else following)
    flags = shlex.join(f"{flag}={','.join(entries)}" for flag, entries in lists.items())
    return f"if every node has {folders[0]}, give srun: {flags}"
