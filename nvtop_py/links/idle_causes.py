"""Why a job leaves NVLink idle: the causes in the machine, ranked with those in the job."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nvtop_py.core.wording import numbered, plural
from nvtop_py.links.detours import how_to_stay_on_nvlink, linked_gpus
from nvtop_py.links.history import NodeLinks
from nvtop_py.links.idle_job_causes import IdleCause, isolation_causes, mpi_build_causes, setting_causes
from nvtop_py.links.rows import peer_groups, share_no_link
from nvtop_py.model.gpus import LINK_DOWN
from nvtop_py.model.processes import ProcessInfo


class Suspect(NamedTuple):
    """A job's share of one node."""

    links: NodeLinks
    gpus: Sequence[int]  # indices in the layout
    processes: Sequence[ProcessInfo]


def _fabric_not_up(suspect: Suspect) -> Iterator[IdleCause]:
    gpus = [suspect.links.layout.gpus[column] for column in suspect.gpus]
    if stuck := [gpu for gpu in gpus if gpu.fabric_is_down]:
        yield IdleCause(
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


def _some_links_down(suspect: Suspect) -> Iterator[IdleCause]:
    if down := _with_links_down(suspect, some_work=True):
        seen = f"Some links are down on {numbered('GPU', down)}, though others are up."
        yield IdleCause("some links are down", seen, "See nvlink-down.")


def _links_unusable(suspect: Suspect) -> Iterator[IdleCause]:
    links = suspect.links
    gpus = {column: links.layout.gpus[column] for column in suspect.gpus}
    sliced = [gpu.index for gpu in gpus.values() if gpu.mig]
    down = _with_links_down(suspect, some_work=False)
    if sliced:
        seen = f"MIG is on for {numbered('GPU', sliced)}, and MIG instances have no NVLink."
        yield IdleCause("MIG is on", seen, "Turn MIG off (nvidia-smi -mig 0), or use whole GPUs.")
    if off := [gpu.index for gpu in gpus.values() if gpu.link_bandwidth_mode == "off"]:
        seen = f"The NVLink bandwidth mode of {numbered('GPU', off)} is 'off'."
        yield IdleCause(
            "the bandwidth mode is off", seen, "Ask the administrator for the full bandwidth mode."
        )
    if down:
        yield IdleCause("links are down", f"Links are down on {numbered('GPU', down)}.", "See nvlink-down.")
    # Links that are off lead nowhere, which says nothing about the wiring.
    wired = all(peer_groups(links, p) and LINK_DOWN not in links.states[links.span(p)] for p in gpus)
    if wired and share_no_link(links, gpus):
        sets = linked_gpus(links, range(len(links.layout.gpus)))
        yield IdleCause(
            "these GPUs share no link",
            f"The job's GPUs share no link: those of {numbered('GPU', (g.index for g in gpus.values()))}"
            " lead elsewhere.",
            how_to_stay_on_nvlink(len(gpus), sets)
            if len(sets[0]) > 1
            else "Choose GPUs that are linked to each other; `nvidia-smi topo -m` shows which are.",
        )


def idle_causes(suspect: Suspect, needs_one: bool) -> list[IdleCause]:
    """The causes, the surest first. With `needs_one`, hints and what could not be checked are given too."""
    settings = list(setting_causes(suspect.processes))
    causes = [
        *_links_unusable(suspect),
        *_fabric_not_up(suspect),
        *settings,
        *isolation_causes(suspect.processes),
        *_some_links_down(suspect),
    ]
    if not any(process.resolved for process in suspect.processes):
        seen = "No process is visible on these GPUs, as from inside a container. They may be unrelated."
        fix = "Watch from the host, or share its pids (docker run --pid=host), to have the settings checked."
        return [*causes, IdleCause("its processes cannot be seen from here", seen, fix)]
    if not needs_one:
        return causes
    if not settings:
        causes += mpi_build_causes(suspect.processes)
    if unread := [process for process in suspect.processes if process.tuning is None]:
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
