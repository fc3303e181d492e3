"""A benchmark's times over message sizes, and the rules that check them, for `explain` and `bench mpi`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Literal

from msgspec import Struct, structs

from nvtop_py.core.finding import Finding, severity_order
from nvtop_py.core.wording import number, plural, rate

# A change of protocol, or leaving the cache, makes time grow up to 1.7 times faster than size in
# healthy tables, and makes a larger message up to 1.2 times faster.
CLIFF_FACTOR = 2.5
INVERSION_FACTOR = 2.0
SAG_FACTOR = 2.0
# Ranks leave a collective at different times, but within a few steps of its algorithm.
MAX_RANK_SPREAD = 10.0
MAX_BYTES_PER_S = 10e12  # beyond any GPU's own memory

# In these every rank needs data from another. In Bcast, Reduce, Gather or Scatter some may leave at once.
_EVERY_RANK_WAITS = re.compile(r"(?i)allreduce|allgather|all-?to-?all|reduce[_ -]scatter|sendrecv|exchange")
_PING_PONG = re.compile(r"(Multi-)?PingPong\w*|OSU MPI(-\w+)? Latency Test")


class Timing(Struct, frozen=True):
    size_bytes: int
    time_us: float | None  # the figure that is compared across sizes; `Sweep.basis` says which it is
    min_us: float | None = None
    mean_us: float | None = None
    max_us: float | None = None
    bytes_per_s: float | None = None
    correct: bool | None = None  # whether the right data arrived; None if the benchmark did not check
    bus_bytes_per_s: float | None = None  # nccl-tests' busbw; `bytes_per_s` is then its algbw


class Sweep(Struct, frozen=True):
    benchmark: str
    basis: str
    timings: tuple[Timing, ...]
    ranks: int | None = None
    idle_ranks: int | None = None  # ranks of the same job that took no part
    placement: Literal["same node", "different nodes"] | None = None
    spread: Literal["ranks", "batches"] = "ranks"  # what minimum, mean and maximum run over
    origin: str | None = None  # the file and line of its header
    host: str | None = None
    check_failure: str | None = None  # the benchmark's own message that its data was wrong
    devices: tuple[tuple[str, int], ...] = ()  # the host and CUDA device of each rank of nccl-tests

    @property
    def title(self) -> str:
        if self.placement:
            return f"{self.benchmark} ({self.placement})"
        return f"{self.benchmark} on {self.ranks} ranks" if self.ranks else self.benchmark

    @property
    def timed(self) -> list[tuple[int, float]]:
        """Lists the sizes and times to compare. A call of 0 bytes often returns without communicating."""
        return [(row.size_bytes, row.time_us) for row in self.timings if row.size_bytes and row.time_us]


def sweep_findings(sweeps: Iterable[Sweep]) -> list[Finding]:
    rules = (_corruption, _cliffs, _inversions, _implausible, _sag, _placement)
    findings = [
        structs.replace(finding, host=sweep.host)
        for sweep in sweeps
        for rule in rules
        for finding in rule(sweep)
    ]
    return sorted(findings, key=severity_order)


def all_clear(sweeps: Sequence[Sweep]) -> list[str]:
    """Returns the line that says that the rules found nothing, if they had something to compare."""
    compared = any(sweep.timed for sweep in sweeps)
    if compared and all(finding.id == "placement-unknown" for finding in sweep_findings(sweeps)):
        return [
            "The times look sound: no sudden jump, no larger size that is faster, none too good to be true."
        ]
    return []


def _us(time_us: float | None) -> str:
    return number(time_us, 2, " µs")


def _evidence(sweep: Sweep, *facts: str) -> str:
    origin = f"\nThe table is at {sweep.origin}." if sweep.origin else ""
    return f"{sweep.title}: " + "\n".join(facts) + origin


def _step_evidence(sweep: Sweep, small: tuple[int, float], large: tuple[int, float]) -> str:
    steps = f"{_us(small[1])} at {small[0]} bytes, {_us(large[1])} at {large[0]} bytes"
    return _evidence(sweep, f"{steps} ({sweep.basis}).")


def _corruption(sweep: Sweep) -> Iterator[Finding]:
    wrong = [row for row in sweep.timings if row.correct is False]
    if not wrong and not sweep.check_failure:
        return
    sizes = f" at {_sizes(wrong)}" if wrong else ""
    facts = [f"its own check of the data failed{sizes}.", *filter(None, [sweep.check_failure])]
    yield Finding(
        "data-corrupt",
        "critical",
        f"{sweep.title} received wrong data{sizes}.",
        _evidence(sweep, *facts),
        "Do not trust results from this library or these nodes until you know why. Repeat the run on other "
        "nodes, and with another transport (UCX_TLS=tcp, NCCL_P2P_DISABLE=1), to see which the fault "
        "follows. 'nvtop-py status --check' looks for memory and link errors.",
    )


def _is_cliff(small: tuple[int, float], large: tuple[int, float]) -> bool:
    return large[1] / small[1] >= CLIFF_FACTOR * large[0] / small[0]


def _cliffs(sweep: Sweep) -> Iterator[Finding]:
    for small, large in pairwise(sweep.timed):
        if _is_cliff(small, large):
            slower = large[1] / small[1]
            yield Finding(
                "latency-cliff",
                "warning",
                f"{sweep.title} takes {slower:.0f} times as long at {large[0]} bytes as at {small[0]}.",
                _step_evidence(sweep, small, large),
                "Repeat the run to rule out noise. A cliff that stays is usually the size at which the "
                "library changes algorithm or protocol, or at which switches begin to drop packets. Move "
                "the eager limit or force another algorithm (Open MPI: coll_tuned_*; MPICH: "
                "MPIR_CVAR_*_INTRA_ALGORITHM; Intel MPI: I_MPI_ADJUST_*; NCCL: NCCL_ALGO and NCCL_PROTO), "
                "and look for retransmissions.",
            )


def _inversions(sweep: Sweep) -> Iterator[Finding]:
    for small, large in pairwise(sweep.timed):
        if small[1] >= INVERSION_FACTOR * large[1]:
            yield Finding(
                "latency-inversion",
                "warning",
                f"{sweep.title} is {small[1] / large[1]:.1f} times faster at {large[0]} bytes "
                f"than at {small[0]}.",
                _step_evidence(sweep, small, large),
                f"Repeat the run to rule out noise. If it stays, the algorithm or protocol that serves "
                f"{large[0]} bytes is the better one here: lower the threshold at which the library turns "
                "to it (UCX_RNDV_THRESH, the eager limit, NCCL_PROTO, or the collective's tuning).",
            )


def _sag(sweep: Sweep) -> Iterator[Finding]:
    timed = sweep.timed
    if not timed:
        return
    peak, last = max(timed, key=_bytes_per_us), timed[-1]
    factor = _bytes_per_us(peak) / _bytes_per_us(last)
    # A fall in one step is reported as a cliff.
    if factor >= SAG_FACTOR and not any(_is_cliff(*step) for step in pairwise(timed[timed.index(peak) :])):
        yield Finding(
            "bandwidth-sag",
            "info",
            f"{sweep.title} ends {factor:.1f} times below its peak bandwidth, which is at {peak[0]} bytes.",
            _step_evidence(sweep, peak, last),
            f"This is harmless if the buffers outgrow a cache beyond {peak[0]} bytes, as they often do "
            "within a node: compare with the cache sizes in lscpu. Between nodes, look for congestion, "
            "or for memory that is registered again for each message.",
        )


def _bytes_per_us(point: tuple[int, float]) -> float:
    return point[0] / point[1]


def _implausible(sweep: Sweep) -> Iterator[Finding]:
    rows = [row for row in sweep.timings if row.size_bytes]
    waits = sweep.spread == "ranks" and _EVERY_RANK_WAITS.search(sweep.benchmark)
    if early := [row for row in rows if waits and _some_left_early(row)]:
        first, sizes = early[0], _sizes(early)
        facts = [
            f"at {sizes} the minimum is under a tenth of the maximum.",
            f"At {first.size_bytes} bytes the fastest rank took {_us(first.min_us)} "
            f"and the slowest {_us(first.max_us)}.",
        ]
        # IMB reduces floats of 4 bytes, and deals them out among the ranks.
        if "scatter" in sweep.benchmark.lower() and early[-1].size_bytes < 4 * (sweep.ranks or 0):
            facts.append("There are fewer elements than ranks at these sizes, so some ranks receive nothing.")
        yield Finding(
            "timing-implausible",
            "warning",
            f"{sweep.title} has a minimum too small to be true at {sizes}.",
            _evidence(sweep, *facts),
            "Some ranks left the call without waiting for data. That pulls the mean down as well: "
            "compare the maximum at these sizes.",
        )
    if impossible := [row for row in rows if _is_impossible(row)]:
        sizes = _sizes(impossible)
        yield Finding(
            "timing-implausible",
            "warning",
            f"{sweep.title} has times that cannot be right at {sizes}.",
            _evidence(
                sweep,
                f"at {sizes} the time is zero, implies more than {rate(MAX_BYTES_PER_S)}, "
                "or has its minimum, mean and maximum out of order.",
            ),
            "Check that the columns were pasted in their order, that the timer is fine enough "
            "(MPI_Wtick), and that the data arrives: run the benchmark with its validation on.",
        )


def _some_left_early(row: Timing) -> bool:
    return row.min_us is not None and row.max_us is not None and row.min_us * MAX_RANK_SPREAD < row.max_us


def _is_impossible(row: Timing) -> bool:
    spread = [time_us for time_us in (row.min_us, row.mean_us, row.max_us) if time_us is not None]
    too_fast = row.time_us is not None and row.size_bytes > row.time_us * 1e-6 * MAX_BYTES_PER_S
    return too_fast or any(less > more + 0.011 for less, more in pairwise(spread))  # printed to 0.01


def _sizes(rows: list[Timing]) -> str:
    first, last = rows[0].size_bytes, rows[-1].size_bytes
    return f"{first} bytes" if len(rows) == 1 else f"{len(rows)} sizes from {first} to {last} bytes"


def _placement(sweep: Sweep) -> Iterator[Finding]:
    if sweep.placement or not sweep.timed or not _PING_PONG.fullmatch(sweep.benchmark):
        return
    size, time_us = sweep.timed[0]
    peak_size, peak_us = max(sweep.timed, key=_bytes_per_us)
    facts = [
        f"{_us(time_us)} at {plural(size, 'byte').replace(',', '')}, "
        f"and at best {rate(peak_size / peak_us * 1e6)} at {peak_size} bytes.",
        "The output does not say where the two ranks ran.",
    ]
    if sweep.idle_ranks:
        facts.append(
            f"They were the first two of {sweep.idle_ranks + (sweep.ranks or 2)}, "
            "and launchers usually fill one node before the next."
        )
    yield Finding(
        "placement-unknown",
        "info",
        f"The two ranks of {sweep.benchmark} may have shared a node, bypassing the network.",
        _evidence(sweep, *facts),
        "A bandwidth above the network's line rate means shared memory. Run one rank on each of two nodes "
        "(srun -N 2 -n 2, mpirun --map-by node, mpiexec -ppn 1), or run 'nvtop-py bench mpi', "
        "which says where its pairs are.",
    )
