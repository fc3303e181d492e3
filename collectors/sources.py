"""Which sources a collector reads: this machine's, or a scenario's."""

from msgspec import structs

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.simulated.scenarios import SCENARIOS, Scenario
from nvtop_py.collectors.source import Source


def build_collector(options: Options) -> Collector:
    if options.simulate:
        return simulated_collector(SCENARIOS[options.simulate], options)
    return Collector(local_hello(options.interval_s), _real_sources(options))


def _real_sources(options: Options) -> dict[str, Source]:
    from nvtop_py.collectors.gpu.source import GpuSource
    from nvtop_py.collectors.host import HostSource
    from nvtop_py.collectors.kernels.source import KernelSource
    from nvtop_py.collectors.processes.source import ProcessSource
    from nvtop_py.collectors.ranks.source import RankSource

    return {
        "gpus": GpuSource(options),
        "processes": ProcessSource(),
        "ranks": RankSource(options),
        "kernels": KernelSource(),
        "host": HostSource(),
    }


def simulated_sources(scenario: Scenario) -> dict[str, Source]:
    from nvtop_py.collectors.simulated.gpus import SimulatedGpus
    from nvtop_py.collectors.simulated.host import SimulatedHost
    from nvtop_py.collectors.simulated.kernels import SimulatedKernels
    from nvtop_py.collectors.simulated.processes import SimulatedProcesses
    from nvtop_py.collectors.simulated.ranks import SimulatedRanks

    return {
        "gpus": SimulatedGpus(scenario),
        "processes": SimulatedProcesses(scenario),
        "ranks": SimulatedRanks(scenario),
        "kernels": SimulatedKernels(scenario),
        "host": SimulatedHost(scenario),
    }


def simulated_collector(scenario: Scenario, options: Options) -> Collector:
    sources = simulated_sources(scenario)
    simulated = tuple(sources)
    if options.real_ranks:
        from nvtop_py.collectors.ranks.source import RankSource
        from nvtop_py.collectors.simulated.processes import SimulatedProcesses

        sources["processes"] = SimulatedProcesses(scenario, as_ranks=False)
        sources["ranks"] = RankSource(options._replace(sampling=False))
        simulated = tuple(part for part in simulated if part != "ranks")
    hello = local_hello(options.interval_s, simulated)
    return Collector(structs.replace(hello, host=f"sim-{scenario.node + 1:02}"), sources)
