"""Finds a launcher or container runtime in a command, but not among a program's own arguments."""

import os
from collections.abc import Container, Sequence

MPI_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "prterun")
CONTAINER_RUNTIMES = ("docker", "podman", "apptainer", "singularity", "enroot")
# Programs that run the rest of their command line.
_PREFIXES = (
    "env",
    "time",
    "timeout",
    "nice",
    "nohup",
    "stdbuf",
    "taskset",
    "numactl",
    "sudo",
    "salloc",
    "srun",
)


def name_of(word: str) -> str:
    """'/usr/bin/mpirun.openmpi' is 'mpirun', but 'mpirun.py' is somebody's own."""
    name, _, variant = os.path.basename(word).partition(".")
    return name if variant in ("", "openmpi", "mpich", "hydra") else os.path.basename(word)


def index_of(command: Sequence[str], names: Container[str]) -> int | None:
    searched = command if name_of(command[0]) in (*_PREFIXES, *MPI_LAUNCHERS) else command[:1]
    return next((index for index, word in enumerate(searched) if name_of(word) in names), None)


def leading_options(words: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs each word with the one before it, up to the first that can be neither a flag nor a value."""
    pairs = list(zip(["", *words], words, strict=False))
    for index, (before, word) in enumerate(pairs):
        if not word.startswith("-") and not (before.startswith("-") and "=" not in before):
            return pairs[:index]
    return pairs
