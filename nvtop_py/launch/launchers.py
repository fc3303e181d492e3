"""Makes a launcher pass our variables on to the ranks that it starts on other nodes."""

import os
import re
from collections.abc import Mapping, Sequence

from nvtop_py.core.errors import UserError
from nvtop_py.launch.command_words import MPI_LAUNCHERS, index_of, leading_options, name_of
from nvtop_py.launch.environment import PROBE_VARIABLES, Probed
from nvtop_py.launch.program import find_program

_ENV_LIST = "mca_base_env_list"
_HYDRA_RESTRICTIONS = ("genvnone", "envnone", "genvlist", "envlist")
_OPEN_MPI_FILES = ("~/.openmpi/mca-params.conf", "/etc/openmpi/openmpi-mca-params.conf")
# The options of srun that take no value.
_SRUN_SWITCH = (
    "-[EHIkKlOQsuvXZ]+|--(contiguous|disable-status|exact|exclusive|hold|immediate|kill-on-bad-exit|label"
    "|multi-prog|no-allocate|no-kill|overcommit|overlap|oversubscribe|preserve-env|pty|quiet|spread-job"
    "|unbuffered|verbose)"
)


def export_to_ranks(
    command: Sequence[str], environment: Mapping[str, str], names: Sequence[str], probed: Probed
) -> tuple[list[str], dict[str, str]]:
    """Returns the command and environment with which `names` reach every rank.

    `probed` adds the probes to an environment, for a command that gives one of the variables a value itself.
    """
    words, changed = list(command), dict(environment)
    if exported := _exported(changed.get("SLURM_EXPORT_ENV", "ALL"), names, probed):
        changed["SLURM_EXPORT_ENV"] = exported
    index = index_of(words, (*MPI_LAUNCHERS, "srun"))
    if index is None:
        return words, changed
    try:
        path = os.path.realpath(find_program(words[index], environment))
    except UserError:
        return words, changed
    rest = words[index + 1 :]
    if name_of(words[index]) == "srun":
        rest = _for_slurm(rest, names, probed)
    elif _is_open_mpi(path):
        rest = _for_open_mpi(rest, changed, names, probed, path)
    elif _is_hydra(path):
        rest = _for_hydra(rest, {name: changed[name] for name in names}, probed)
    return [*words[: index + 1], *rest], changed


def _is_hydra(path: str) -> bool:
    return path.endswith((".hydra", ".mpich")) or _beside(path, "hydra_pmi_proxy")


def _is_open_mpi(path: str) -> bool:
    # Debian has both families in one folder, but there each link leads to a telling name.
    return path.endswith(("orterun", "prterun", ".openmpi")) or (
        _beside(path, "ompi_info") and not _is_hydra(path)
    )


def _beside(path: str, name: str) -> bool:
    return os.path.exists(os.path.join(os.path.dirname(path), name))


def _with_probe(setting: str, probed: Probed) -> str:
    name, equals, value = setting.partition("=")
    return (
        f"{name}={probed({name: value}).get(name, value)}" if equals and name in PROBE_VARIABLES else setting
    )


def _joined(listed: str, separator: str, names: Sequence[str], probed: Probed) -> str:
    settings = [_with_probe(setting, probed) for setting in listed.split(separator) if setting]
    given = {setting.partition("=")[0] for setting in settings}
    return separator.join([*settings, *(name for name in names if name not in given)])


def _for_open_mpi(
    words: list[str], environment: dict[str, str], names: Sequence[str], probed: Probed, path: str
) -> list[str]:
    """It passes on only what it is told to: by -x, or by one list. Version 4 refuses to start with both."""
    separator = environment.get(f"OMPI_MCA_{_ENV_LIST}_delimiter", ";")
    if _ENV_LIST in words[:-1]:
        index = words.index(_ENV_LIST) + 1
        return [*words[:index], _joined(words[index], separator, names, probed), *words[index + 1 :]]
    listed = environment.get(f"OMPI_MCA_{_ENV_LIST}") or _list_in_files(path)
    if listed:
        environment[f"OMPI_MCA_{_ENV_LIST}"] = _joined(listed, separator, names, probed)
        return words
    given = {word.partition("=")[0] for flag, word in zip(["", *words], words, strict=False) if flag == "-x"}
    flags = [word for name in names if name not in given for word in ("-x", name)]
    changed = list(flags)
    for flag, word in zip(["", *words], words, strict=False):
        # After a colon comes another program, with flags of its own.
        changed += [word, *flags] if word == ":" else [_with_probe(word, probed) if flag == "-x" else word]
    return changed


def _list_in_files(launcher: str) -> str | None:
    installed = os.path.join(os.path.dirname(os.path.dirname(launcher)), "etc", "openmpi-mca-params.conf")
    for path in (*map(os.path.expanduser, _OPEN_MPI_FILES), installed):
        try:
            with open(path, errors="surrogateescape") as file:
                settings = [line.partition("=") for line in file]
        except OSError:
            continue
        for name, _, value in settings:
            if name.strip() == _ENV_LIST:
                return value.strip().strip("\"'")
    return None


def _for_hydra(words: list[str], values: Mapping[str, str], probed: Probed) -> list[str]:
    """It passes on everything, unless told not to."""
    changed, missing = list(words), dict(values)
    for index, flag in enumerate(words[:-2]):
        if flag.lstrip("-") in ("genv", "env") and flag.startswith("-"):
            name, equals, _ = words[index + 1].partition("=")
            missing.pop(name, None)
            if equals:
                changed[index + 1] = _with_probe(words[index + 1], probed)
            else:
                changed[index + 2] = _with_probe(f"{name}={words[index + 2]}", probed).partition("=")[2]
    if not any(word.startswith("-") and word.lstrip("-") in _HYDRA_RESTRICTIONS for word in words):
        return changed
    return [word for name, value in missing.items() for word in ("-genv", name, value)] + changed


def _for_slurm(words: list[str], names: Sequence[str], probed: Probed) -> list[str]:
    """It passes on everything, unless --export says otherwise."""
    changed = list(words)
    for index, (before, word) in enumerate(leading_options(words)):
        if re.fullmatch(_SRUN_SWITCH, before) and not word.startswith("-"):
            break  # the program, whose own --export is not srun's
        if word.startswith("--export=") and (exported := _exported(word[len("--export=") :], names, probed)):
            changed[index] = f"--export={exported}"
        elif before == "--export":
            changed[index] = _exported(word, names, probed) or word
    return changed


def _exported(listed: str, names: Sequence[str], probed: Probed) -> str | None:
    """Returns None if the list can stay as it is."""
    if listed.upper() in ("NONE", "NIL"):
        return ",".join(names)
    joined = _joined(listed, ",", () if "ALL" in listed.upper().split(",") else names, probed)
    return None if joined == listed else joined
