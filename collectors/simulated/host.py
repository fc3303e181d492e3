"""The CPUs, memory and network of a simulated node."""

from nvtop_py.collectors.simulated.gpus import HANG_AFTER_S
from nvtop_py.collectors.simulated.scenarios import Scenario
from nvtop_py.collectors.simulated.source import SimulatedSource
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.model.host import Adapter, HostLayout, HostSample

CORES = 112
TICKS_PER_S = 100


class SimulatedHost(SimulatedSource):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario, f"host {scenario.node}")
        adapters = (Adapter("mlx5_0:1", "infiniband"), Adapter("eth0", "ethernet"))
        self._layout = HostLayout(CORES, 2 * 2**40, adapters)
        self._counts = [0.0] * 6

    def read(self, tick: Moment) -> Reading:
        span_s = self._advance(tick)
        scenario, around = self._scenario, self._random.uniform
        hung = scenario.absent_rank is not None and self._age_s > HANG_AFTER_S
        fabric = 38e9 * around(0.9, 1.1) if scenario.nodes > 1 and not hung else 0
        busy_cores = min(scenario.processes * (1 if hung else around(2.6, 3.2)) + 0.4, CORES)
        input_rate = 2e4 if hung else 180e6 * around(0.6, 1.4)
        rates = (busy_cores * TICKS_PER_S, CORES * TICKS_PER_S, fabric, fabric, input_rate / 60, input_rate)
        self._counts = [count + rate * span_s for count, rate in zip(self._counts, rates, strict=True)]
        counts = tuple(map(int, self._counts))
        totals = counts[:2], (24 + 9 * scenario.ranks) << 30, counts[2:]
        if not tick.tables:
            return Reading(self._layout, HostSample(*totals))
        # Each rank has four cores, and spins on the first.
        tenths = (("9000" if hung else "9864") * scenario.processes)[:CORES].ljust(CORES, "0")
        load = (round(busy_cores, 2),) * 3
        return Reading(self._layout, HostSample(*totals, core_tenths=tenths, load=load))
