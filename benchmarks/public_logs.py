"""Plays public `nvidia-smi dmon` logs of Llama-2-70B through the rules, and scores their warnings.

    python -m benchmarks.public_logs CHECKOUT

CHECKOUT is a copy of github.com/hibagus/SC26_NVLink_vs_PCIe. Each of its runs was made with NVLink on and
off, and gives its tokens a second. The threshold for much traffic comes from these logs, so this guards
against regressions, and says nothing of unseen jobs.
"""

import argparse
import re
import sys
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nvtop_py.core.arrays import Floats
from nvtop_py.gpus import faults
from nvtop_py.links import rules as link_rules
from nvtop_py.model.gpus import GpuInfo, GpuLayout, GpuSample, GpuUser, LinkInfo
from nvtop_py.model.messages import FORMAT, Hello, Layout, Message, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival

# The logs have no header. These are their columns after the date and time, as their values suggest.
GPU, POWER, BUSY, SM_CLOCK, PCIE_SENT, PCIE_RECEIVED, LINK_RECEIVED, LINK_SENT = 0, 1, 4, 11, 14, 15, 16, 17
COLUMNS = 18
GAUGES = ("busy_pct", "power_w", "sm_clock_mhz", "pcie_tx_bytes_per_s", "pcie_rx_bytes_per_s")
RULES = [rule for rule in (*link_rules.RULES, *faults.RULES) if re.match("nvlink-|gpu-slow", rule.id)]
NAME = re.compile(r"(?P<gpus>\d)xH100_(?P<model>NVL|SXM5)_(?P<watts>\d+)W_.*_(?P<tensor>\d)TP_(?P<off>NO)?")
# A costly run must warn for at least this share of its busy time.
MOST = 0.9


class Run(NamedTuple):
    folder: Path
    setup: re.Match[str]
    tokens_per_s: float

    @property
    def twin_key(self) -> str:
        """What it shares with the run that differs only in NVLink."""
        return re.sub("NO_?NVLINK", "NVLINK", str(self.folder))

    @property
    def expected(self) -> tuple[str, str | None]:
        """Its group, and the warning that it should get. Only its name decides, and none of its figures."""
        tensor = int(self.setup["tensor"])
        if self.setup["off"] and tensor > 1:
            return "NVLink off, tensor parallelism", "nvlink-unused"
        if self.setup["off"]:
            return "NVLink off, pipeline stages only", None
        if self.setup["model"] == "NVL" and tensor > 2:
            return "NVLink on, four-way tensor parallelism on two pairs", "nvlink-bypassed"
        return "NVLink on, all others", None


def unpacked(archive: Path) -> str:
    with tarfile.open(archive) as tar:
        file = tar.extractfile(next(member for member in tar if member.isfile()))
        return file.read().decode(errors="replace") if file else ""


def read_ticks(folder: Path) -> Floats | None:
    """The log as [tick, GPU, column]. It is the one whose name says NVDMON or -NVLINK-."""
    logs = [path for path in folder.glob("*.csv.tar.gz") if re.search("NVDMON|-NVLINK-", path.name)]
    if not logs:
        return None
    rows = [line.split(",")[2:] for line in unpacked(logs[0]).replace(" -", " nan").splitlines()]
    table = np.array([row for row in rows if len(row) == COLUMNS], float)
    table[table[:, BUSY] > 100, BUSY] = np.nan  # as the collector does
    gpus = int(table[:, GPU].max()) + 1
    return table[: len(table) // gpus * gpus].reshape(-1, gpus, COLUMNS)


def layout_of(run: Run, gpus: int, used: list[int]) -> Layout:
    """The logs name neither links nor processes. NVL cards are bridged in pairs, and SXM5 has switches."""

    def links(gpu: int) -> tuple[LinkInfo, ...]:
        if run.setup["model"] == "NVL":
            return tuple(LinkInfo(n, "gpu", f"pci-{gpu ^ 1}", "4.0", 25e9) for n in range(12))
        return tuple(LinkInfo(n, "switch", None, "4.0", 25e9) for n in range(18))

    infos = tuple(
        GpuInfo(
            gpu,
            f"GPU-{gpu}",
            f"H100 {run.setup['model']}",
            f"pci-{gpu}",
            power_limit_w=float(run.setup["watts"]),
            links=links(gpu),
            link_counter="total",
            users=(GpuUser(100 + gpu),) if gpu in used else (),
        )
        for gpu in range(gpus)
    )
    ranks = tuple(
        ProcessInfo(100 + gpu, command=("llama",), job="llama", job_certain=True, rank=rank, tuning={})
        for rank, gpu in enumerate(used)
    )
    return Layout(GpuLayout(infos, GAUGES), ProcessLayout(ranks))


def messages(run: Run, ticks: Floats, used: list[int]) -> Iterator[Message]:
    """A tick is a second, and a rate is in MiB/s. The links' rates are summed into each GPU's counters."""
    layout = layout_of(run, ticks.shape[1], used)
    yield from (Hello(FORMAT, "", "node", "boot"), layout)
    links = sum(len(gpu.links) for gpu in (layout.gpus or GpuLayout()).gpus)
    gauges = ticks[..., [BUSY, POWER, SM_CLOCK, PCIE_SENT, PCIE_RECEIVED]] * [1, 1, 1, 2**20, 2**20]
    totals = np.nancumsum(ticks[..., [LINK_SENT, LINK_RECEIVED]], 0).astype(np.int64) * 2**20
    for second, (levels, moved) in enumerate(zip(gauges, totals, strict=True), 1):
        values = tuple(None if np.isnan(value) else value for value in levels.ravel().tolist())
        unknown, counted = (-1,) * 2 * links, tuple(moved.ravel().tolist())
        yield Sample(second, second, GpuSample((second,) * len(moved), values, "u" * links, unknown, counted))


def play(run: Run, ticks: Floats, every_s: int) -> tuple[int, Counter[str]]:
    """How many looks found all of the job's GPUs busy, and how many of all looks gave each warning."""
    used = sorted(np.argsort(-np.nansum(ticks[..., BUSY], 0))[: int(run.setup["gpus"])].tolist())
    busy = (ticks[:, used, BUSY] >= 30).all(1)
    # Some logs go on for hours after the job. The processes are taken to start a minute before their work.
    working = np.flatnonzero((ticks[:, used, BUSY] > 0).any(1))
    kept = slice(max(working[0] - 60, 0), np.flatnonzero(busy)[-1] + 60)
    session, busy, busy_looks = Session(), busy[kept], 0
    warnings: Counter[str] = Counter()
    for tick, message in enumerate(messages(run, ticks[kept], used), -2):
        session.ingest([Arrival("node", message, max(tick, 0))])
        if tick >= 0 and tick % every_s == 0:
            found = (finding for rule in RULES for finding in rule.check(session.snapshot))
            warnings.update({finding.id for finding in found if finding.severity != "info"})
            busy_looks += bool(busy[tick])
    return busy_looks, warnings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--every", type=int, default=5, metavar="S", help="seconds between looks (default 5)")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the runs with this in their name")
    args = parser.parse_args()
    runs = [
        Run(log.parent, setup, float(speed[1]))
        for log in sorted(args.checkout.glob("data_logging/*/*/*.log.tar.gz"))
        if (setup := NAME.match(log.parent.name))
        and (speed := re.search(r"Tokens per second: ([\d.]+)", unpacked(log)))
    ]
    if not runs:
        parser.error(f"{args.checkout} has no runs under data_logging/")
    with_links = {run.twin_key: run.tokens_per_s for run in runs if not run.setup["off"]}
    scores: dict[str, list[bool]] = defaultdict(list)
    for run in (run for run in runs if args.only in run.folder.name):
        name = f"{run.folder.parent.name.rpartition('Data_')[2]}/{run.folder.name}"
        if (ticks := read_ticks(run.folder)) is None:
            print(f"{name:58} has no log of its GPUs")
            continue
        (group, wanted), (looks, warnings) = run.expected, play(run, ticks, args.every)
        right = set(warnings) <= {wanted} and (not wanted or warnings[wanted] >= MOST * looks)
        scores[group].append(right)
        gain = f"NVLink gains {with_links[run.twin_key] / run.tokens_per_s:.2f}x" if run.setup["off"] else ""
        said = ", ".join(f"{id_} at {count}" for id_, count in warnings.items()) or "no warning"
        print(f"{name:58} {gain:18} {'ok' if right else 'WRONG':5} {looks} busy looks; {said}", flush=True)
    for group, results in scores.items():
        print(f"{group}: {sum(results)} of {len(results)} right")
    return not all(map(all, scores.values()))


if __name__ == "__main__":
    sys.exit(main())
