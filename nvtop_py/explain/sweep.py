"""A benchmark's times over message sizes, whether pasted or measured here."""

from typing import Literal

from msgspec import Struct


class Timing(Struct, frozen=True):
    size_bytes: int
    time_us: float | None  # the figure that is compared across sizes; `Sweep.basis` says which it is
    min_us: float | None = None
    mean_us: float | None = None
    max_us: float | None = None
    bytes_per_s: float | None = None


class Sweep(Struct, frozen=True):
    benchmark: str
    basis: str
    timings: tuple[Timing, ...]
    ranks: int | None = None
    idle_ranks: int | None = None  # of the same job, waiting meanwhile
    placement: Literal["same node", "different nodes"] | None = None
    spread: Literal["ranks", "batches"] = "ranks"  # what minimum, mean and maximum run over
    origin: str | None = None  # the file and line of its header

    @property
    def title(self) -> str:
        ranks = f" on {self.ranks} ranks" if self.ranks and not self.placement else ""
        return f"{self.benchmark}{ranks}{f' ({self.placement})' if self.placement else ''}"

    @property
    def timed(self) -> list[tuple[int, float]]:
        """Sizes and times that can be compared. A call of 0 bytes often returns without communicating."""
        return [(row.size_bytes, row.time_us) for row in self.timings if row.size_bytes and row.time_us]
