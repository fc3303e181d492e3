"""The histories of all subjects. Their rules are listed in `rules.py`."""

from nvtop_py.core.store import HistoryRow
from nvtop_py.gpus.history import GpuHistory
from nvtop_py.kernels.history import KernelHistory
from nvtop_py.links.history import LinkHistory
from nvtop_py.nccl.remarks import NcclRemarksHistory
from nvtop_py.nodes.history import HostHistory
from nvtop_py.pace.counters import CounterHistory
from nvtop_py.pace.memory_kills import KillHistory
from nvtop_py.processes.history import ProcessHistory
from nvtop_py.ranks.history.cluster import RankHistory
from nvtop_py.stacks.history import StackHistory

HISTORIES = (
    HistoryRow("gpus", "gpus", GpuHistory),
    HistoryRow("links", "gpus", LinkHistory),
    HistoryRow("processes", "processes", lambda _: ProcessHistory()),
    HistoryRow("kernels", "kernels", KernelHistory),
    HistoryRow("host", "host", HostHistory),
    HistoryRow("ranks", "ranks", RankHistory),
    HistoryRow("nccl", "ranks", lambda _: NcclRemarksHistory()),
    HistoryRow("stacks", "stacks", lambda _: StackHistory()),
    HistoryRow("counters", None, lambda _: CounterHistory()),
    HistoryRow("memory_kills", None, lambda _: KillHistory()),
)
