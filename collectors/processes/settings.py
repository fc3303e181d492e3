"""The settings of a process that are safe to send: tuning variables, without secrets."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from typing import BinaryIO

from nvtop_py.collectors.probes import FOLDER_PREFIX, FOLDER_VARIABLE, SHARED_MEMORY, probe_file
from nvtop_py.collectors.processes.proc_files import read_library_folder, read_namespace, text_of
from nvtop_py.model.processes import ProbeState
from nvtop_py.model.secrets import without_secrets

_TUNING = re.compile(
    r"(NCCL|TORCH_NCCL|UCX|UCC|HPL|NVSHMEM|CUDA_MPS|MPICH_GPU)_\w+"
    r"|OMPI_MCA_(btl|pml|mtl|osc|coll|opal_cuda|mpi_yield)\w*"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING)|NVIDIA_VISIBLE_DEVICES"
    r"|OMP_(NUM_THREADS|PROC_BIND|PLACES)|I_MPI_(FABRICS|OFFLOAD|PIN_DOMAIN|WAIT_MODE)"
    r"|MPIR_CVAR_ENABLE_GPU|MV2_(USE_CUDA|CUDA_IPC)|SLURM_(GPUS_PER_TASK|GPU_BIND|TRES_BIND)",
    re.ASCII,
)
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|AUTH|CRED|COOKIE|PRIVATE", re.IGNORECASE)
_UCX_FILTERS = {"CPU vendor", "CPU model", "Product name"}
_MAX_VARIABLES = 100
_MAX_VALUE_CHARACTERS = 400
_MAX_FILE_BYTES = 65536


def tuning_of(settings: Iterable[tuple[str, str]]) -> dict[str, str]:
    kept = sorted(
        item for item in settings if _TUNING.fullmatch(item[0]) and not _SECRET_NAME.search(item[0])
    )
    masked = {name[:100]: without_secrets([value])[0] for name, value in kept[:_MAX_VARIABLES]}
    return {name: value[:_MAX_VALUE_CHARACTERS] for name, value in masked.items()}


def nccl_files(pid: int, uid: int, environment: Mapping[str, str], home: str) -> dict[str, dict[str, str]]:
    """NCCL's files as the process sees them. NCCL_CONF_FILE replaces the one in the home folder."""
    homes = dict.fromkeys(filter(None, (home, environment.get("HOME"))))
    chosen = environment.get("NCCL_CONF_FILE")
    paths = [
        *([chosen] if chosen else [os.path.join(home, ".nccl.conf") for home in homes]),
        "/etc/nccl.conf",
    ]
    found = {path: _nccl_settings(_read_file(pid, uid, path)) for path in paths}
    return {path: settings for path, settings in found.items() if settings}


def ucx_files(pid: int, uid: int, environment: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """UCX's files as the process sees them. One that comes earlier here overrides the later ones."""
    library_folder = read_library_folder(pid, b"libucs.so")
    folders = (
        ".",
        environment.get("UCX_CONFIG_DIR"),
        environment.get("HOME"),
        library_folder and os.path.normpath(f"{library_folder}/../etc/ucx"),
        "/etc/ucx",
    )
    paths = (os.path.join(folder, "ucx.conf") for folder in folders if folder)
    found = {text_of(os.fsencode(path)): _ucx_settings(_read_file(pid, uid, path)) for path in paths}
    return {path: settings for path, settings in found.items() if settings}


def host_name_of(pid: int, uid: int) -> str | None:
    """Gives its host name, if a container gives it another than ours. Engines write that to /etc/hostname."""
    if read_namespace(pid, "uts") in (None, read_namespace("self", "uts")):
        return None
    return unless_own_host(_read_file(pid, uid, "/etc/hostname").strip()[:64])


def unless_own_host(name: str | None) -> str | None:
    return name if name and name.partition(".")[0] != os.uname().nodename.partition(".")[0] else None


def probe_state(pid: int, kind: str, entries: Sequence[str]) -> ProbeState:
    """`entries` are the libraries that the process was told to load."""
    ours = probe_file(kind)
    for entry in entries:
        if ours and os.path.basename(entry) == os.path.basename(ours):
            can_look = "/" in entry and os.path.exists(_as_seen_by(pid, "/"))
            return "missing" if can_look and not os.path.exists(_as_seen_by(pid, entry)) else "ours"
    return "other" if entries else "absent"


def unread_probe_folder(environment: Mapping[str, str], uid: int) -> str | None:
    """Where the probes of a process with this environment write, if this collector does not look there."""
    theirs = environment.get(FOLDER_VARIABLE) or f"{SHARED_MEMORY}/{FOLDER_PREFIX}{uid}"
    parent, name = os.path.split(os.path.normpath(theirs))
    if ours := os.environ.get(FOLDER_VARIABLE):
        is_read = os.path.normpath(theirs) == os.path.normpath(ours)
    else:
        is_read = parent == SHARED_MEMORY and name.startswith(FOLDER_PREFIX)
    return None if is_read else theirs[:_MAX_VALUE_CHARACTERS]


def _as_seen_by(pid: int, path: str) -> str:
    return f"/proc/{pid}/root{path}" if path.startswith("/") else f"/proc/{pid}/cwd/{path}"


def open_file_of(pid: int, uid: int, path: str) -> BinaryIO | None:
    """A file that a process has named, as it sees it; None if that is missing, empty or not to be read."""
    # The job chooses the path and the collector may be root: open no device or pipe, and no private file
    # of another user. O_PATH pins the file without opening it.
    try:
        pinned = os.open(_as_seen_by(pid, path), os.O_PATH)
    except (OSError, ValueError):
        return None
    try:
        facts = os.fstat(pinned)
        if not stat.S_ISREG(facts.st_mode) or not facts.st_size:
            return None
        if uid not in (0, facts.st_uid) and not facts.st_mode & stat.S_IROTH:
            return None
        return open(f"/proc/self/fd/{pinned}", "rb")
    except OSError:
        return None
    finally:
        os.close(pinned)


def _read_file(pid: int, uid: int, path: str) -> str:
    if file := open_file_of(pid, uid, path):
        with file, contextlib.suppress(OSError):
            return file.read(_MAX_FILE_BYTES).decode("utf-8-sig", "backslashreplace")
    return ""


def _nccl_settings(text: str) -> dict[str, str]:
    entries = (line.partition("=") for line in text.splitlines() if line.startswith("NCCL_"))
    # NCCL never replaces a value that it has, so the first line for a name counts.
    return tuning_of({name: value.strip() for name, equals, value in list(entries)[::-1] if equals}.items())


def _ucx_settings(text: str) -> dict[str, str]:
    """An INI file, in which the last value counts. Sections for certain machines only are left out."""
    import configparser  # few nodes have such a file

    parser = configparser.RawConfigParser(strict=False, allow_no_value=True, inline_comment_prefixes=";")
    parser.optionxform = str  # type: ignore[assignment, method-assign]  # keep the names' case
    with contextlib.suppress(configparser.Error):  # like UCX, keep the lines that made sense
        parser.read_file(["[all]", *map(str.strip, text.splitlines())])
    sections = (section for section in parser.values() if not _UCX_FILTERS & section.keys())
    return tuning_of(
        {name: value for section in sections for name, value in section.items() if value}.items()
    )
