"""Why the NCCL probe does not time a process, in words for the Ranks pane."""

import os

from nvtop_py.collectors.nccl.file import Facts, Mode, text_of
from nvtop_py.collectors.nccl.rank import NcclRank
from nvtop_py.collectors.probes import NCCL_VARIABLE, probe_file
from nvtop_py.model.processes import ProcessInfo

INTERFACE_VERSION = 5
_OURS = probe_file("nccl")

_BY_MODE = {
    Mode.OFF_FOR_SEVERAL_GPUS: "the NCCL probe does not time a process that drives several GPUs",
    Mode.OFF_FOR_LACK_OF_ROOM: "the job has more communicators or peers than the NCCL probe has room for",
}


def note_of_rank(rank: NcclRank) -> str:
    if not rank.counting:
        return note_of_file(rank.counts.facts)
    if rank.uses_graphs:
        return "only --trace-kernels can time the collectives in CUDA graphs"
    return "the NCCL probe cannot follow this job's calls on the GPU"


def note_of_file(facts: Facts) -> str:
    """Says why a process that has loaded the probe is not measured."""
    if facts.counting:
        return "this job has no NCCL communicator of several ranks yet"
    if facts.mode == Mode.OFF_FOR_OTHER_PLUGIN:
        return _other_plugin(text_of(facts.other_plugin))
    if facts.mode != Mode.UNKNOWN_INTERFACE:
        return _BY_MODE[Mode(facts.mode)]
    if facts.newest_interface < INTERFACE_VERSION:
        return "the NCCL probe needs NCCL 2.28 or later"
    return f"the NCCL probe does not know version {facts.newest_interface} of NCCL's profiler interface"


def note_of_process(process: ProcessInfo) -> str:
    """Says why a process that has loaded NCCL has no probe file."""
    named = os.path.basename((process.tuning or {}).get(NCCL_VARIABLE, ""))
    if not _OURS:
        return "the NCCL probe was not built: install a C compiler, then install nvtop-py again"
    if not named:
        return "the NCCL probe is not loaded: start the job with run or wrap, and without --no-nccl-probe"
    if named != os.path.basename(_OURS):
        return _other_plugin(named)
    return "NCCL has not loaded the probe: it is not in use yet, is older than 2.28, or cannot reach it"


def _other_plugin(name: str) -> str:
    if name.lower() == "none":
        return f"{NCCL_VARIABLE} is set to none"
    return f"NCCL takes one profiler plugin, and has {name}"
