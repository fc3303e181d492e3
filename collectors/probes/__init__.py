"""The libraries that load into a job, and where they write."""

import os

TYPE_CHECKING = False  # `wrap` imports this in every rank, and typing and pathlib take milliseconds
if TYPE_CHECKING:
    from pathlib import Path

FOLDER_VARIABLE = "NVTOP_PY_PROBE_DIR"
NCCL_VARIABLE = "NCCL_PROFILER_PLUGIN"
SHARED_MEMORY = "/dev/shm"
FOLDER_PREFIX = "nvtop-py-"


def probe_file(kind: str) -> str | None:
    """Gives the "mpi", "cuda" or "nccl" probe, or None if the install had no C compiler to build it with."""
    path = os.path.join(os.path.dirname(os.path.realpath(__file__)), f"libnvtop_py_{kind}.so")
    return path if os.path.isfile(path) else None


def probe_path(kind: str) -> "Path | None":
    from pathlib import Path

    path = probe_file(kind)
    return Path(path) if path else None


def probe_folder() -> "Path":
    """Returns where this user's probes write. The first probe makes it, with mode 0700."""
    from pathlib import Path

    return Path(os.environ.get(FOLDER_VARIABLE) or f"{SHARED_MEMORY}/{FOLDER_PREFIX}{os.geteuid()}")


def make_probe_folder() -> str | None:
    """Returns what is wrong, if anything. Collectors catch an early crash only in a folder that exists."""
    folder = probe_folder()
    try:
        folder.mkdir(0o700, exist_ok=True)
    except OSError as error:
        return (
            f"the probes cannot write to {folder} ({error.strerror}); set {FOLDER_VARIABLE} to a local folder"
        )
    return None


def other_folder_note(folder: str) -> str:
    return f"writes to {folder}, which is not read here; watch with {FOLDER_VARIABLE}={folder}"
