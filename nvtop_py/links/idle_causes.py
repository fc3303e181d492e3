"""Why a job leaves NVLink idle: the causes in the machine, and in its own settings and containers.

A setting counts only if a library that reads it is loaded, and its value is read as that library reads it.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from nvtop_py.core.wording import numbered, plural
from nvtop_py.links.detours import how_to_stay_on_nvlink, linked_gpus
from nvtop_py.links.history import NodeLinks
from nvtop_py.links.rows import peer_groups, share_no_link
from nvtop_py.model.gpus import LINK_DOWN
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.model.programs import program_name

_NCCL = {"nccl", "torch"}  # some builds of PyTorch have NCCL inside
_UCX = {"ucx", "uct_cuda"}
_MPI_FAMILIES = {"openmpi", "cray_mpi", "mvapich"}
_GPU_TRANSPORTS = {*_NCCL, "nvshmem", "uct_cuda", "smcuda", "cray_gtl"}
# These turn on GPU support that is inside libmpi, where the list of libraries cannot show it.
_GPU_SWITCHES = ("MV2_USE_CUDA", "MPIR_CVAR_ENABLE_GPU", "I_MPI_OFFLOAD")
_C_INTEGER = re.compile(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([0-9]+))")


class IdleCause(Struct, frozen=True):
    brief: str
    seen: str
    fix: str


def _strtol(value: str) -> int:
    """As C reads a number: whatever follows it is ignored, and no number at all is 0."""
    found = _C_INTEGER.match(value)
    if not found:
        return 0
    sign, hexadecimal, octal, decimal = found.groups()
    digits, base = (hexadecimal, 16) if hexadecimal else (octal, 8) if octal else (decimal, 10)
    return int(sign + digits, base)


def _is_false(value: str) -> bool:
    return value.strip().lower() in ("0", "false", "no", "off")


def _is_local_level(level: str) -> bool:
    """NCCL takes a level's name only in capitals, and else an older numbering."""
    return level == "LOC" or (level[:1].isdecimal() and _strtol(level) == 0)


def _lacks_cuda_ipc(transports: str) -> bool:
    """UCX takes a transport's own name or an alias that covers it, and a leading ^ excludes the list."""
    names = {name.lstrip("\\").partition(":")[0] for name in transports.removeprefix("^").split(",")}
    listed = bool(names & {"cuda_ipc", "cuda"})
    if transports.startswith("^"):
        return listed
    return bool(transports) and not listed and "all" not in names


def _loads(names: set[str]) -> Callable[[ProcessInfo], bool]:
    return lambda process: bool(names.intersection(process.libraries or ()))


def _loads_mpi(family: str) -> Callable[[ProcessInfo], bool]:
    """Returns True also for an MPI whose files do not say which it is."""
    others = _MPI_FAMILIES - {family}
    return lambda process: _loads({"mpi"})(process) and not _loads(others)(process)


class _Setting(Struct, frozen=True):
    name: str
    is_read_by: Callable[[ProcessInfo], bool]
    turns_off: Callable[[str], bool]
    fix: str


_NCCL_FIX = "Unset {name}: it makes NCCL copy through the host."
_GPU_BUFFERS_FIX = "Set {name}=1 and pass GPU buffers to MPI; without it, data goes through the host."
_IPC_FIX = "Unset {name}: it makes MPI copy between a node's GPUs through the host."
_SETTINGS = (
    _Setting("NCCL_P2P_DISABLE", _loads(_NCCL), lambda value: _strtol(value) == 1, _NCCL_FIX),
    _Setting("NCCL_P2P_LEVEL", _loads(_NCCL), _is_local_level, _NCCL_FIX),
    _Setting(
        "UCX_TLS",
        _loads(_UCX),
        _lacks_cuda_ipc,
        "Let {name} include cuda (or cuda_ipc): that is the transport that crosses NVLink.",
    ),
    _Setting(
        "NVSHMEM_DISABLE_P2P",
        _loads({"nvshmem"}),
        lambda value: not value.startswith(tuple("0nNfF")),
        "Unset {name}: it makes NVSHMEM use the network between a node's GPUs.",
    ),
    _Setting(
        "HPL_P2P_AS_BCAST",
        lambda process: "hpl" in program_name(process.command).lower(),
        lambda value: _strtol(value) == 3,
        "Set {name} to 0 or 1: users report that 3 broadcasts through the host.",
    ),
    _Setting("MPICH_GPU_SUPPORT_ENABLED", _loads_mpi("cray_mpi"), _is_false, _GPU_BUFFERS_FIX),
    _Setting("MPICH_GPU_IPC_ENABLED", _loads_mpi("cray_mpi"), _is_false, _IPC_FIX),
    _Setting("MV2_USE_CUDA", _loads_mpi("mvapich"), _is_false, _GPU_BUFFERS_FIX),
    _Setting("MV2_CUDA_IPC", _loads_mpi("mvapich"), _is_false, _IPC_FIX),
    _Setting("MPIR_CVAR_ENABLE_GPU", _loads_mpi("mpich"), _is_false, _GPU_BUFFERS_FIX),
    _Setting("I_MPI_OFFLOAD", _loads_mpi("intel"), _is_false, _GPU_BUFFERS_FIX),
    _Setting("OMPI_MCA_opal_cuda_support", _loads_mpi("openmpi"), _is_false, _GPU_BUFFERS_FIX),
    _Setting("OMPI_MCA_btl_smcuda_use_cuda_ipc", _loads({"smcuda"}), _is_false, _IPC_FIX),
)


def _look_up(process: ProcessInfo, name: str) -> tuple[str, str] | None:
    """Returns a variable's value and where it is set. The environment comes before the libraries' files."""
    owner = f"its parent, pid {process.settings_from}" if process.settings_from else f"pid {process.pid}"
    sources = {f"the environment of {owner}": process.tuning or {}}
    sources |= process.nccl_files if name.startswith("NCCL_") else {}
    sources |= process.ucx_files if name.startswith("UCX_") else {}
    return next(((values[name], where) for where, values in sources.items() if name in values), None)


def setting_causes(processes: Sequence[ProcessInfo]) -> Iterator[IdleCause]:
    for setting in _SETTINGS:
        for process in processes:
            found = _look_up(process, setting.name)
            if found and setting.is_read_by(process) and setting.turns_off(found[0]):
                quoted = f"{setting.name}={found[0]}"
                yield IdleCause(
                    quoted, f"{quoted} is set in {found[1]}.", setting.fix.format(name=setting.name)
                )
                break


def isolation_causes(processes: Sequence[ProcessInfo]) -> Iterator[IdleCause]:
    """NCCL compares ranks by host name, boot id and /dev/shm. UCX's CUDA IPC needs one PID namespace."""
    nccl, ucx = (list(filter(_loads(names), processes)) for names in (_NCCL, _UCX))
    host_ids = [_look_up(process, "NCCL_HOSTID") for process in nccl]  # it replaces name and boot id
    if len(values := {found[0] for found in host_ids if found}) > 1:
        yield IdleCause(
            "the ranks differ in NCCL_HOSTID",
            f"The ranks have {len(values)} values of NCCL_HOSTID, so NCCL takes them for different hosts.",
            "Give the ranks of a node the same NCCL_HOSTID, or unset it.",
        )
    distinct: dict[str, set[str | None]] = {
        "/dev/shm mounts": {p.shm_device for p in filter(_loads({*_NCCL, "mpi"}), processes) if p.shm_device},
        "host names": set() if any(host_ids) else {p.host_name for p in nccl},
        "PID namespaces": {p.pid_namespace for p in ucx if p.pid_namespace},
    }
    if apart := [f"{len(kinds)} different {name}" for name, kinds in distinct.items() if len(kinds) > 1]:
        yield IdleCause(
            "the ranks are in separate containers",
            f"The ranks have {' and '.join(apart)}, so they do not map each other's GPU memory.",
            "Run the ranks of a node in one container.",
        )
    # After the containers, since each of those has a cgroup too.
    cgroups = {process.cgroup for process in processes if process.cgroup}
    if len(cgroups) > 1 and all(process.gpus_allowed == 1 for process in processes):
        yield IdleCause(
            "each rank's cgroup sees one GPU",
            f"The ranks are in {len(cgroups)} cgroups that each see one GPU, such as {min(cgroups)}.",
            "Let every rank see all of the job's GPUs: in Slurm, --gpus-per-node and --gpu-bind=none.",
        )


def mpi_build_causes(processes: Sequence[ProcessInfo]) -> Iterator[IdleCause]:
    """Only a hint, for when no setting explains it."""

    def lacks_gpu_support(process: ProcessInfo) -> bool:
        tuning = process.tuning or {}
        switched_on = any(not _is_false(tuning.get(name, "0")) for name in _GPU_SWITCHES)
        return _loads({"mpi"})(process) and not _loads(_GPU_TRANSPORTS)(process) and not switched_on

    readable = [process for process in processes if process.libraries is not None]
    if readable and all(map(lacks_gpu_support, readable)):
        yield IdleCause(
            "its MPI may not be CUDA-aware",
            "The ranks have loaded MPI, but no NCCL, NVSHMEM, libuct_cuda or smcuda (a hint only).",
            "Check that the MPI is a CUDA-aware build; `nvtop-py doctor` asks it.",
        )


def _with_links_down(links: NodeLinks, columns: Sequence[int], some_work: bool) -> list[int]:
    return [
        links.layout.gpus[column].index
        for column in columns
        if LINK_DOWN in links.states[links.span(column)] and bool(peer_groups(links, column)) == some_work
    ]


def _links_unusable(links: NodeLinks, columns: Sequence[int]) -> Iterator[IdleCause]:
    gpus = [links.layout.gpus[column] for column in columns]
    if sliced := [gpu.index for gpu in gpus if gpu.mig]:
        seen = f"MIG is on for {numbered('GPU', sliced)}, and MIG instances have no NVLink."
        yield IdleCause("MIG is on", seen, "Turn MIG off (nvidia-smi -mig 0), or use whole GPUs.")
    if off := [gpu.index for gpu in gpus if gpu.link_bandwidth_mode == "off"]:
        seen = f"The NVLink bandwidth mode of {numbered('GPU', off)} is 'off'."
        yield IdleCause(
            "the bandwidth mode is off", seen, "Ask the administrator for the full bandwidth mode."
        )
    if down := _with_links_down(links, columns, some_work=False):
        yield IdleCause("links are down", f"Links are down on {numbered('GPU', down)}.", "See nvlink-down.")
    # Links that are off lead nowhere, which says nothing about the wiring.
    wired = all(peer_groups(links, p) and LINK_DOWN not in links.states[links.span(p)] for p in columns)
    if wired and share_no_link(links, columns):
        sets = linked_gpus(links, range(len(links.layout.gpus)))
        yield IdleCause(
            "these GPUs share no link",
            f"The job's GPUs share no link: those of {numbered('GPU', (g.index for g in gpus))}"
            " lead elsewhere.",
            how_to_stay_on_nvlink(len(gpus), sets)
            if len(sets[0]) > 1
            else "Choose GPUs that are linked to each other; `nvidia-smi topo -m` shows which are.",
        )
    if stuck := [gpu for gpu in gpus if gpu.fabric_is_down]:
        yield IdleCause(
            "the fabric is not up",
            f"The fabric state of {numbered('GPU', (gpu.index for gpu in stuck))} is '{stuck[0].fabric}'.",
            "Start Fabric Manager (systemctl start nvidia-fabricmanager), in the driver's version.",
        )


def idle_causes(
    links: NodeLinks, columns: Sequence[int], processes: Sequence[ProcessInfo], needs_one: bool
) -> list[IdleCause]:
    """Judges a job's GPUs on one node, by their places in the layout. The surest cause comes first.

    With `needs_one`, hints and what could not be checked are given too.
    """
    settings = list(setting_causes(processes))
    causes = [*_links_unusable(links, columns), *settings, *isolation_causes(processes)]
    if down := _with_links_down(links, columns, some_work=True):
        seen = f"Some links are down on {numbered('GPU', down)}, though others are up."
        causes.append(IdleCause("some links are down", seen, "See nvlink-down."))
    if not any(process.resolved for process in processes):
        seen = "No process is visible on these GPUs, as from inside a container. They may be unrelated."
        fix = "Watch from the host, or share its pids (docker run --pid=host), to have the settings checked."
        return [*causes, IdleCause("its processes cannot be seen from here", seen, fix)]
    if not needs_one:
        return causes
    if not settings:
        causes += mpi_build_causes(processes)
    if unread := [process for process in processes if process.tuning is None]:
        owners = ", ".join(sorted({process.user for process in unread if process.user})) or "another user"
        seen = (
            f"Could not read the environment or libraries of {plural(len(unread), 'process', 'processes')}"
            f" of {owners}, so their settings were not checked."
        )
        fix = f"Watch as {owners}, or as root, from outside any container, to have the settings checked."
        causes.append(IdleCause("could not read another user's processes for the cause", seen, fix))
    if not causes:
        seen = (
            "Checked the ranks' environment, NCCL's and UCX's files, their libraries, cgroups and"
            " containers, and the fabric, and found none of the known causes. A variable that a process sets"
            " after it starts cannot be seen."
        )
        fix = (
            "See whether the job exchanges data between GPUs at all. `nvtop-py bench gpu` tests the counters."
        )
        causes.append(IdleCause("no known cause found", seen, fix))
    return causes
