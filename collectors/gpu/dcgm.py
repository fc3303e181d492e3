"""SM activity from `dcgmi dmon`, for GPUs without GPM. While it runs, Nsight and CUPTI are locked out."""

import re
import shutil
import subprocess
import threading
import time
from collections.abc import Collection

# In the order of dmon's columns. Not every GPU has the last four, and then dmon refuses them all.
FIELDS = {
    1002: "sm_active_pct",
    1003: "sm_occupancy_pct",
    1004: "tensor_pct",
    1005: "memory_bandwidth_pct",
    1006: "fp64_pct",
    1007: "fp32_pct",
}
_ESSENTIAL = 2
_WAITING = "DCGM has given no figure yet"
_ROW = re.compile(r"\s*GPU\s+(\d+)\s+(.+)")  # rows of MIG instances start with GPU-I


def parse_row(line: str) -> tuple[int, list[float | None]] | None:
    """Returns DCGM's id of a GPU and its values in per cent; None for a header or any other line."""
    row = _ROW.fullmatch(line.rstrip())
    return (int(row[1]), [_percentage(word) for word in row[2].split()]) if row else None


def _percentage(word: str) -> float | None:
    """A blank is N/A, or a huge number."""
    try:
        share = float(word)
    except ValueError:
        return None
    return round(min(share, 1) * 100, 1) if 0 <= share < 2 else None


def parse_discovery(listing: str) -> dict[int, str]:
    """Returns UUIDs by DCGM's ids, which differ from NVML's wherever a cgroup hides a GPU."""
    entries = re.findall(r"^\|\s*(\d+)\s*\|[^+]*?UUID:\s*(GPU-[\w-]+)", listing, re.MULTILINE)
    return {int(number): uuid for number, uuid in entries}


class Dcgm:
    def __init__(self, uuids: Collection[str], interval_s: float) -> None:
        self.problem = _WAITING  # why a GPU has no figure
        self._uuids = uuids
        self._interval_s = min(interval_s, 5)
        self._latest: dict[str, tuple[float, dict[str, float | None]]] = {}
        self._process: subprocess.Popen[str] | None = None
        self._closed = False
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="dcgm", daemon=True).start()

    def gauges(self, uuid: str) -> dict[str, float | None]:
        last_seen_s, gauges = self._latest.get(uuid, (0.0, {}))
        return gauges if time.monotonic() - last_seen_s < 2 * self._interval_s + 1 else {}

    def _run(self) -> None:
        if not shutil.which("dcgmi"):
            self.problem = "dcgmi is not on the PATH; it comes with NVIDIA's datacenter-gpu-manager"
            return
        try:
            listing = self._start("discovery", "-l").communicate()[0]
            uuids = {number: uuid for number, uuid in parse_discovery(listing).items() if uuid in self._uuids}
            if not uuids:
                first_line = next((line for line in listing.splitlines() if line.strip()), "nothing")
                self.problem = (
                    f"dcgmi does not list this GPU; is nv-hostengine running? It says: {first_line[:200]}"
                )
                return
            for fields in (list(FIELDS), list(FIELDS)[:_ESSENTIAL]):
                error_line = self._read_dmon(uuids, fields)
                if self._latest:
                    break
            self.problem = f"dcgmi dmon has stopped{error_line and ': '}{error_line[:200]}"
        except OSError as error:
            self.problem = f"dcgmi does not start: {error}"

    def _start(self, *arguments: str) -> "subprocess.Popen[str]":
        line_buffered = ["stdbuf", "-oL"] if shutil.which("stdbuf") else []
        with self._lock:
            if self._closed:
                raise OSError("the collector is closing")
            # Should the collector be killed, the pipe ends dcgmi at its next line.
            self._process = subprocess.Popen(
                [*line_buffered, "dcgmi", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            return self._process

    def _read_dmon(self, uuids: dict[int, str], fields: list[int]) -> str:
        """Read rows until dmon ends, and return the last error that it gave."""
        arguments = ("-e", ",".join(map(str, fields)), "-i", ",".join(map(str, uuids)))
        error = ""
        with self._start("dmon", *arguments, "-d", str(round(self._interval_s * 1000))) as process:
            for line in process.stdout or ():
                if (row := parse_row(line)) and row[0] in uuids:
                    gauges = dict(zip(FIELDS.values(), row[1], strict=False))
                    self._latest[uuids[row[0]]] = (time.monotonic(), gauges)
                elif "error" in line.lower():
                    error = line.strip()
        return error

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._process:
                self._process.terminate()
