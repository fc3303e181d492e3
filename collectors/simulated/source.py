"""What the sources of a simulated node share."""

import random

from nvtop_py.collectors.simulated.scenarios import Scenario
from nvtop_py.collectors.source import Moment, Source


class SimulatedSource(Source):
    def __init__(self, scenario: Scenario, seed: str | int = 0) -> None:
        self._scenario = scenario
        self._random = random.Random(seed)
        self._began_s: float | None = None
        self._age_s = 0.0  # since the first tick

    def _advance(self, tick: Moment) -> float:
        """Moves the age on to this tick, and returns the time since the last."""
        if self._began_s is None:
            self._began_s = tick.mono_s
        before_s, self._age_s = self._age_s, tick.mono_s - self._began_s
        return self._age_s - before_s
