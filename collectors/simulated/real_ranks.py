"""The demo's real ranks beside a simulated node's processes."""

import os
from typing import cast

from nvtop_py.collectors.processes.source import ProcessSource
from nvtop_py.collectors.simulated.processes import SimulatedProcesses
from nvtop_py.collectors.simulated.scenarios import Scenario
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.collectors.stacks.source import StackSource
from nvtop_py.model.messages import Layout
from nvtop_py.model.processes import USAGE, ProcessLayout, ProcessSample
from nvtop_py.model.requests import TakeStacks


class MixedProcesses:
    """Of the real processes, only the ranks that the collector's parent has started."""

    def __init__(self, scenario: Scenario) -> None:
        self._simulated = SimulatedProcesses(scenario, as_ranks=False)
        self._real = ProcessSource()
        self._demo_pid = os.getppid()

    def read(self, tick: Moment) -> Reading:
        # Both are asked for their tables with every tick, since a sample has all of a table or none.
        tick = tick._replace(tables=True, layout=Layout())
        rows = {}
        for reading in (self._simulated.read(tick), self._real.read(tick)):
            layout, sample = cast(ProcessLayout, reading.layout), cast(ProcessSample, reading.sample)
            for n, process in enumerate(layout.processes):
                if process.gpus_held or self._demo_pid in dict(process.ancestors):
                    usage = (sample.usage or ())[n * len(USAGE) : (n + 1) * len(USAGE)]
                    rows[process.pid] = process, sample.cpu_ms[n], usage, sample.states[n]
        processes, cpu_ms, usages, states = zip(*rows.values(), strict=True)
        return Reading(ProcessLayout(processes), ProcessSample(cpu_ms, sum(usages, ()), "".join(states)))

    def close(self) -> None:
        self._real.close()


class RankStacks(StackSource):
    """A simulated process's pid may be that of some real process, which must be left alone."""

    def read(self, tick: Moment) -> Reading:
        listed = tick.layout.processes.processes if tick.layout.processes else ()
        self._real_pids = {process.pid for process in listed if process.rank is not None}
        # Without the scheduler's counts: the demo's ranks sleep in place of work, so all would look blocked.
        return super().read(tick._replace(layout=Layout()))

    def _refusal(self, pid: int, request: TakeStacks) -> str | None:
        return (
            super()._refusal(pid, request) if pid in self._real_pids else "a simulated process has no stack"
        )
