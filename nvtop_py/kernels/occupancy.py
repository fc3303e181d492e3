"""What a launch shape can use of a GPU, by the rules of NVIDIA's occupancy calculator."""

from functools import lru_cache
from typing import Literal, NamedTuple

Limiter = Literal["warps", "registers", "shared memory", "blocks"]

WARP_THREADS = 32
# An SM's 64 Ki registers lie in four partitions, and a warp takes its own from one, in units of 256.
PARTITIONS = 4
PARTITION_REGISTERS = 16 * 1024
REGISTER_UNIT = 256


class SmLimits(NamedTuple):
    warps: int
    blocks: int
    shared_kib: int  # with the largest carve-out, which the driver picks when a kernel needs it
    shared_unit_bytes: int = 128
    reserved_shared_bytes: int = 1024  # what the driver keeps for each block


LIMITS = {
    (7, 0): SmLimits(64, 32, 96, 256, 0),
    (7, 2): SmLimits(64, 32, 96, 256, 0),
    (7, 5): SmLimits(32, 16, 64, 256, 0),
    (8, 0): SmLimits(64, 32, 164),
    (8, 6): SmLimits(48, 16, 100),
    (8, 7): SmLimits(48, 16, 164),
    (8, 8): SmLimits(48, 16, 100),
    (8, 9): SmLimits(48, 24, 100),
    (9, 0): SmLimits(64, 32, 228),
    (10, 0): SmLimits(64, 32, 228),
    (10, 1): SmLimits(48, 24, 228),
    (10, 3): SmLimits(64, 32, 228),
    (11, 0): SmLimits(48, 24, 228),
    (12, 0): SmLimits(48, 24, 100),
    (12, 1): SmLimits(48, 24, 100),
}


class Occupancy(NamedTuple):
    blocks_per_sm: int
    occupancy_pct: float  # of the warps that an SM can hold
    limiter: Limiter


def sms_at_most(blocks: int, sm_count: int | None) -> int | None:
    """A block runs on one SM, so a grid covers no more SMs than it has blocks."""
    return min(blocks, sm_count) if sm_count else None


@lru_cache(maxsize=4096)
def occupancy(
    compute_capability: tuple[int, int] | None, threads: int, registers: int, shared_bytes: int
) -> Occupancy | None:
    """Tells how many blocks of a shape fit on one SM at once, or None if the GPU's limits are unknown."""
    limits = LIMITS.get(compute_capability) if compute_capability else None
    if limits is None or threads <= 0:
        return None
    warps = _rounded_up(threads, WARP_THREADS) // WARP_THREADS
    fits: dict[Limiter, int] = {"warps": limits.warps // warps, "blocks": limits.blocks}
    if registers > 0:
        warp_registers = _rounded_up(registers * WARP_THREADS, REGISTER_UNIT)
        fits["registers"] = PARTITION_REGISTERS // warp_registers * PARTITIONS // warps
    if (block_bytes := shared_bytes + limits.reserved_shared_bytes) > 0:
        fits["shared memory"] = limits.shared_kib * 1024 // _rounded_up(block_bytes, limits.shared_unit_bytes)
    limiter = min(fits, key=fits.__getitem__)
    return Occupancy(fits[limiter], 100 * fits[limiter] * warps / limits.warps, limiter)


def waves(blocks: int, sm_count: int | None, fit: Occupancy | None) -> float | None:
    """Tells how many times the grid fills the whole GPU."""
    return blocks / (sm_count * fit.blocks_per_sm) if sm_count and fit and fit.blocks_per_sm else None


def _rounded_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
