"""The stacks of a simulated node's ranks: a slow one writes a checkpoint, and an absent one is in a loop."""

from msgspec.structs import replace

from nvtop_py.collectors.simulated.ranks import STRAGGLER_SHARE
from nvtop_py.collectors.simulated.scenarios import FIRST_PID, Scenario
from nvtop_py.collectors.simulated.source import SimulatedSource
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.model.stacks import Frame, ProcessStacks, Stack, StackLayout

EVERY_S = 10.0
SAMPLING_S = 4.0

_MAIN = Frame("main", "train.py", 112)
_STEP = Stack((Frame("train_step", "train.py", 61), _MAIN), 1 - STRAGGLER_SHARE)
_WAIT = Stack(
    (Frame("MPI_Allreduce", "libmpi.so", library=True), Frame("average_gradients", "train.py", 74), _MAIN),
    STRAGGLER_SHARE,
    "communication",
)
_CHECKPOINT = Stack(
    (Frame("write", "libc.so", library=True), Frame("save_checkpoint", "train.py", 88), _MAIN),
    STRAGGLER_SHARE,
    "file-io",
    "/scratch/model.pt",
)
_AUGMENT = Stack((Frame("augment", "data.py", 61), _MAIN), 0.0)
_ENDLESS_LOOP = Stack((Frame("find_loss_scale", "train.py", 97), _MAIN), 1.0)


class SimulatedStacks(SimulatedSource):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self._layout = StackLayout()
        self._due_s = float("-inf")

    def read(self, tick: Moment) -> Reading:
        self._advance(tick)
        if tick.mono_s >= self._due_s:
            self._due_s = tick.mono_s + EVERY_S
            self._layout = StackLayout(tuple(self._sampled(n, tick) for n in range(self._scenario.ranks)))
        return Reading(self._layout)

    def _sampled(self, index: int, tick: Moment) -> ProcessStacks:
        scenario = self._scenario
        rank = scenario.node * scenario.ranks + index
        slow = rank == scenario.slow_rank
        stacks: tuple[Stack, ...] = (_STEP, _CHECKPOINT if slow else _WAIT)
        if scenario.slow_rank is None:
            pace = scenario.pace_at(self._age_s)
            stacks = (replace(_STEP, share=pace), *([replace(_AUGMENT, share=1 - pace)] if pace < 1 else []))
        if scenario.absent_rank is not None:
            stacks = (_ENDLESS_LOOP if rank == scenario.absent_rank else replace(_WAIT, share=1.0),)
        return ProcessStacks(
            FIRST_PID + index,
            request=round(tick.mono_s),
            program=scenario.program[-1],
            wall_s=tick.wall_s,
            seconds=SAMPLING_S,
            on_core=_STEP.share if slow else 1.0,
            activities={
                kind: sum(each.share for each in stacks if each.activity == kind)
                for kind in dict.fromkeys(stack.activity for stack in stacks)
            },
            native=stacks,
        )
