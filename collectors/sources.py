"""Builds the collector of a real or a simulated node from its sources."""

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
from nvtop_py.collectors.simulated.scenarios import SCENARIOS, Scenario
from nvtop_py.collectors.source import Source
from nvtop_py.collectors.stacks.source import StackSource
from nvtop_py.model.requests import Attach, TakeStacks


def build_collector(options: Options) -> Collector:
    if options.simulate:
        return simulated_collector(SCENARIOS[options.simulate], options)
    hello = local_hello(options.interval_s, requests=[Attach, TakeStacks] if options.stacks else [Attach])
    # They are read in this order, and each sees the layouts of those above it.
    sources: dict[str, Source] = {
        "gpus": WithLocalPids(GpuSource(options)),
        "processes": ProcessSource(),
        "ranks": RankSource(options),
        "kernels": KernelSource(LINGER_S + round(options.interval_s)),
        "host": HostSource(),
        "stacks": StackSource(options),
    }
    return Collector(structs.replace(hello, users=options.users), sources, MarkReader())


def simulated_collector(scenario: Scenario, options: Options) -> Collector:
    from nvtop_py.collectors.simulated import gpus, host, kernels, nccl, processes, ranks, real_ranks, stacks

    sources: dict[str, Source] = {
        "gpus": gpus.SimulatedGpus(scenario),
        "processes": processes.SimulatedProcesses(scenario),
        "ranks": nccl.SimulatedNccl(scenario) if scenario.nccl else ranks.SimulatedRanks(scenario),
        "kernels": kernels.SimulatedKernels(scenario),
        "host": host.SimulatedHost(scenario),
    }
    real: dict[str, Source] = {}
    if options.real_ranks:
        sources["processes"] = real_ranks.MixedProcesses(scenario)
        real = {
            "ranks": RankSource(options._replace(sampling=False)),
            "stacks": real_ranks.RankStacks(options),
        }
    elif scenario.stacks:
        sources["stacks"] = stacks.SimulatedStacks(scenario)
    simulated = tuple(part for part in sources if part not in real)
    hello = local_hello(options.interval_s, simulated, [TakeStacks] if real and options.stacks else [])
    return Collector(structs.replace(hello, host=f"sim-{scenario.node + 1:02}"), sources | real)
