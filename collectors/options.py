"""What a collector can be told when it starts, on this node or another."""

from typing import NamedTuple

MIN_INTERVAL_S = 0.2
MAX_INTERVAL_S = 3600.0


class Options(NamedTuple):
    interval_s: float = 1.0
    gpus: str | None = None  # indices, ranges and UUIDs, separated by commas
    gpm: bool = True
    dcgm: bool = False
    sampling: bool = True
    stacks: bool = True
    simulate: str | None = None  # a scenario of the demo
    real_ranks: bool = False  # with `simulate`: read the ranks of real jobs beside the made-up GPUs
    users: tuple[str, ...] = ()  # if any are named, only their processes
    all_users: bool = False  # root takes the stacks of everybody's jobs without being asked

    def arguments(self) -> list[str]:
        """Returns the flags of `nvtop-py collect` that mean the same."""
        return [
            *(["--interval", str(self.interval_s)] if self.interval_s != 1 else []),
            *(["--gpus", self.gpus] if self.gpus else []),
            *([] if self.gpm else ["--no-gpm"]),
            *(["--dcgm"] if self.dcgm else []),
            *([] if self.sampling else ["--no-sampling"]),
            *([] if self.stacks else ["--no-stacks"]),
            *(["--all-users"] if self.all_users else []),
            *(["--simulate", self.simulate] if self.simulate else []),
            *(["--real-ranks"] if self.real_ranks else []),
            *(f"--user={name}" for name in self.users),
        ]
