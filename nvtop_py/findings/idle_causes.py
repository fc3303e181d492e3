"""Why a job leaves NVLink idle: one function for each known cause."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nvtop_py.metrics.links import peer_groups, share_no_link
from nvtop_py.model.gpus import LINK_DOWN
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.store.links import NodeLinks
from nvtop_py.wording import numbered, plural

_GPU_TRANSPORTS = {"nccl", "nvshmem", "uct_cuda", "smcuda"}
# UCX accepts a transport's name or an alias that covers it.
_UCX_IPC = {"cuda_ipc", "cuda"}
_C_INTEGER = re.compile(r"[+-]?(?:0x([0-9a-f]+)|(0[0-7]*|[0-9]+))", re.IGNORECASE)


class Suspect(NamedTuple):
    """A job's share of one node."""

    links: NodeLinks
    gpus: Sequence[int]  # indices in the layout
    processes: Sequence[ProcessInfo]


class Cause(NamedTuple):
    brief: str
    seen: str
    fix: str


def _setting(process: ProcessInfo, name: str) -> tuple[str, str] | None:
    """A variable's value and where it stands. The environment comes before NCCL's files."""
    places = {f"the environment of pid {process.pid}": process.tuning or {}, **process.nccl_files}
    return next(((values[name], where) for where, values in places.items() if name in values), None)


def _first_setting(suspect: Suspect, name: str, bad: Callable[[str], bool], fix: str) -> Iterator[Cause]:
    for process in suspect.processes:
        if (found := _setting(process, name)) and bad(found[0].strip()):
            yield Cause(f"{name}={found[0]}", f"{name}={found[0]} stands in {found[1]}.", fix)
            return


def _is_zero(value: str) -> bool | None:
    """None for no number. NCCL reads numbers with strtoll, which ignores what follows, such as a comment."""
    found = _C_INTEGER.match(value)
    return not (found[1] or found[2]).strip("0") if found else None


def _nccl_peer_access_off(suspect: Suspect) -> Iterator[Cause]:
    fix = "Unset {}: it makes NCCL copy through the host."
    turns_off: dict[str, Callable[[str], bool]] = {
        "NCCL_P2P_DISABLE": lambda value: _is_zero(value) is False,
        "NCCL_P2P_LEVEL": lambda level: level.upper() == "LOC" or _is_zero(level) is True,
    }
    for name, bad in turns_off.items():
        yield from _first_setting(suspect, name, bad, fix.format(name))


def _ucx_lacks_ipc(transports: str) -> bool:
    names = {
        name.strip().lstrip("\\").partition(":")[0] for name in transports.lstrip("^").lower().split(",")
    }
    if transports.startswith("^"):
        return bool(names & _UCX_IPC)
    return bool(transports) and not names & {*_UCX_IPC, "all"}


def _ucx_without_cuda_ipc(suspect: Suspect) -> Iterator[Cause]:
    fix = "Let UCX_TLS include cuda (or cuda_ipc): that is the transport that crosses NVLink."
    yield from _first_setting(suspect, "UCX_TLS", _ucx_lacks_ipc, fix)


def _hpl_through_host(suspect: Suspect) -> Iterator[Cause]:
    fix = "Set HPL_P2P_AS_BCAST to 0 or 1: users report that 3 broadcasts through the host."
    yield from _first_setting(suspect, "HPL_P2P_AS_BCAST", lambda mode: mode == "3", fix)


def _one_gpu_per_cgroup(suspect: Suspect) -> Iterator[Cause]:
    cgroups = {process.cgroup for process in suspect.processes if process.cgroup}
    if len(cgroups) > 1 and all(process.gpus_allowed == 1 for process in suspect.processes):
        yield Cause(
            "each rank's cgroup sees one GPU",
            f"The ranks are in {len(cgroups)} cgroups that each see one GPU, such as {min(cgroups)}.",
            "Let every rank see all of the job's GPUs: in Slurm, --gpus-per-node and --gpu-bind=none.",
        )


def _one_container_per_gpu(suspect: Suspect) -> Iterator[Cause]:
    memories = {process.shm_device for process in suspect.processes if process.shm_device}
    namespaces = {process.ipc_namespace for process in suspect.processes if process.ipc_namespace}
    apart = [
        f"{len(kinds)} different {name}"
        for kinds, name in ((memories, "/dev/shm mounts"), (namespaces, "IPC namespaces"))
        if len(kinds) > 1
    ]
    if apart:
        yield Cause(
            "the ranks are in separate containers",
            f"The ranks have {' and '.join(apart)}, so they take each other for different hosts.",
            "Run the ranks of a node in one container.",
        )


def _fabric_not_up(suspect: Suspect) -> Iterator[Cause]:
    gpus = [suspect.links.layout.gpus[column] for column in suspect.gpus]
    if stuck := [gpu for gpu in gpus if gpu.fabric not in (None, "done")]:
        yield Cause(
            "the fabric is not up",
            f"The fabric state of {numbered('GPU', (gpu.index for gpu in stuck))} is '{stuck[0].fabric}'.",
            "Start Fabric Manager (systemctl start nvidia-fabricmanager), in the driver's version.",
        )


def _with_links_down(suspect: Suspect, some_work: bool) -> list[int]:
    links = suspect.links
    return [
        links.layout.gpus[column].index
        for column in suspect.gpus
        if LINK_DOWN in links.states[links.span(column)] and bool(peer_groups(links, column)) == some_work
    ]


def _some_links_down(suspect: Suspect) -> Iterator[Cause]:
    if down := _with_links_down(suspect, some_work=True):
        seen = f"Some links are down on {numbered('GPU', down)}, though others are up."
        yield Cause("some links are down", seen, "See nvlink-down.")


def _links_unusable(suspect: Suspect) -> Iterator[Cause]:
    links = suspect.links
    gpus = {column: links.layout.gpus[column] for column in suspect.gpus}
    sliced = [gpu.index for gpu in gpus.values() if gpu.mig]
    down = _with_links_down(suspect, some_work=False)
    if sliced:
        seen = f"MIG is on for {numbered('GPU', sliced)}, and MIG instances have no NVLink."
        yield Cause("MIG is on", seen, "Turn MIG off (nvidia-smi -mig 0), or use whole GPUs.")
    if down:
        yield Cause("links are down", f"Links are down on {numbered('GPU', down)}.", "See nvlink-down.")
    # Links that are off lead nowhere, which says nothing about the wiring.
    wired = all(peer_groups(links, p) and LINK_DOWN not in links.states[links.span(p)] for p in gpus)
    if wired and share_no_link(links, gpus):
        yield Cause(
            "these GPUs share no link",
            f"The job's GPUs share no link: those of {numbered('GPU', (g.index for g in gpus.values()))}"
            " lead elsewhere.",
            "Choose GPUs that are linked to each other; the topology view shows which are.",
        )


def _mpi_not_cuda_aware(suspect: Suspect) -> Iterator[Cause]:
    mapped = [set(process.libraries) for process in suspect.processes if process.libraries is not None]
    if mapped and all("mpi" in names and not names & _GPU_TRANSPORTS for names in mapped):
        yield Cause(
            "its MPI may not be CUDA-aware",
            "The ranks have loaded MPI, but no NCCL, NVSHMEM, libuct_cuda or smcuda (a hint only).",
            "Check that the MPI is a CUDA-aware build; `nvtop-py doctor` asks it.",
        )


# The surest first.
_CHECKS = (
    _links_unusable,
    _fabric_not_up,
    _nccl_peer_access_off,
    _ucx_without_cuda_ipc,
    _hpl_through_host,
    _one_container_per_gpu,  # each container has a cgroup too
    _one_gpu_per_cgroup,
    _some_links_down,
    _mpi_not_cuda_aware,
)


def idle_causes(suspect: Suspect) -> list[Cause]:
    causes = [cause for check in _CHECKS for cause in check(suspect)]
    if unread := [process for process in suspect.processes if process.tuning is None]:
        owners = ", ".join(sorted({process.user for process in unread if process.user})) or "another user"
        seen = (
            f"Could not read the environment or libraries of {plural(len(unread), 'process', 'processes')}"
            f" of {owners}, so their NCCL, UCX and HPL settings were not checked."
        )
        fix = f"Watch as {owners}, or as root, from outside any container, to have the settings checked."
        causes.append(Cause("could not read another user's processes for the cause", seen, fix))
    if not causes:
        seen = (
            "Checked the ranks' environment, NCCL's files, their libraries, cgroups and containers, and the"
            " fabric, and found none of the known causes. A variable that a process sets after it starts"
            " cannot be seen."
        )
        fix = (
            "See whether the job exchanges data between GPUs at all (NCCL_DEBUG=INFO names the transport)."
            " `nvtop-py bench gpu` tests the counters."
        )
        causes.append(Cause("no known cause found", seen, fix))
    return causes
