"""The table of sources, and collectors that are built from it."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.gpu.source import GpuSource
from nvtop_py.collectors.host import HostSource
from nvtop_py.collectors.kernels.source import LINGER_S, KernelSource
from nvtop_py.collectors.mark_reader import MarkReader
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.processes.own_pids import WithLocalPids
from nvtop_py.collectors.processes.source import ProcessSource
from nvtop_py.collectors.ranks.source import RankSource
from nvtop_py.collectors.simulated.gpus import SimulatedGpus
from nvtop_py.collectors.simulated.host import SimulatedHost
from nvtop_py.collectors.simulated.kernels import SimulatedKernels
from nvtop_py.collectors.simulated.nccl import SimulatedNccl
from nvtop_py.collectors.simulated.processes import SimulatedProcesses
from nvtop_py.collectors.simulated.ranks import SimulatedRanks
from nvtop_py.collectors.simulated.real_ranks import MixedProcesses, RankStacks
from nvtop_py.collectors.simulated.scenarios import SCENARIOS, Scenario
from nvtop_py.collectors.simulated.stacks import SimulatedStacks
from nvtop_py.collectors.source import Source
from nvtop_py.collectors.stacks.source import StackSource
from nvtop_py.model.requests import Attach, TakeStacks


class SourceRow(NamedTuple):
    part: str  # its field in `Layout` and in `Sample`
    real: Callable[[Options], Source]
    simulated: Callable[[Scenario], Source] | None


# They are read in this order, and each sees the layouts of those above it.
SOURCES = (
    SourceRow("gpus", lambda options: WithLocalPids(GpuSource(options)), SimulatedGpus),
    SourceRow("processes", lambda _: ProcessSource(), SimulatedProcesses),
    SourceRow("ranks", RankSource, lambda each: SimulatedNccl(each) if each.nccl else SimulatedRanks(each)),
    SourceRow(
        "kernels", lambda options: KernelSource(LINGER_S + round(options.interval_s)), SimulatedKernels
    ),
    SourceRow("host", lambda _: HostSource(), SimulatedHost),
    SourceRow("stacks", StackSource, None),
)


def build_collector(options: Options) -> Collector:
    if options.simulate:
        return simulated_collector(SCENARIOS[options.simulate], options)
    hello = local_hello(options.interval_s, requests=[Attach, TakeStacks] if options.stacks else [Attach])
    return Collector(
        structs.replace(hello, users=options.users),
        {row.part: row.real(options) for row in SOURCES},
        MarkReader(),
    )


def simulated_collector(scenario: Scenario, options: Options) -> Collector:
    sources = {row.part: row.simulated(scenario) for row in SOURCES if row.simulated}
    real: dict[str, Source] = {}
    if options.real_ranks:
        sources["processes"] = MixedProcesses(scenario)
        real = {"ranks": RankSource(options._replace(sampling=False)), "stacks": RankStacks(options)}
    elif scenario.stacks:
        sources["stacks"] = SimulatedStacks(scenario)
    simulated = tuple(part for part in sources if part not in real)
    hello = local_hello(options.interval_s, simulated, [TakeStacks] if real and options.stacks else [])
    return Collector(structs.replace(hello, host=f"sim-{scenario.node + 1:02}"), sources | real)
