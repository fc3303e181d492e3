"""The size of an hour's recording, and seeking in a day's: `python -m benchmarks.recording [HOURS]`.

The node is the simulated one with 8 busy GPUs of 18 links and 8 ranks, whose counters and gauges are noisy.
The peers are gzip on the same lines, and unpacking the file from its start, as a reader with no index must.
"""

import contextlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import zstandard

from nvtop_py.recording.recording import Recording
from nvtop_py.session.playback.recording_player import RecordingPlayer
from tests.support.recordings import text_of, write_recording
from tests.support.simulation import arrivals

SEEKS = 20


def size_of_an_hour(folder):
    path = write_recording(folder / "hour", arrivals("underfilled", 3600))
    text = text_of(path)
    size_mb, gzip_mb = path.stat().st_size / 1e6, len(zlib.compress(text)) / 1e6
    print(
        f"an hour: {size_mb:.1f} MB (at most 25) of {len(text) / 1e6:.0f}, {size_mb / gzip_mb:.2f} of gzip's"
    )
    return size_mb <= 25


def seeking(path):
    """Runs in a process of its own, whose peak memory is then the player's."""
    began_s = time.perf_counter()
    with contextlib.closing(RecordingPlayer(Recording(path))) as player:
        print(f"opening: {time.perf_counter() - began_s:.2f} s")
        times_s = []
        for share in [0.9999, *random.Random(1).choices([n / 1000 for n in range(1000)], k=SEEKS - 1)]:
            began_s = time.perf_counter()
            player.seek(share * player.end_s)
            times_s.append(time.perf_counter() - began_s)
            assert abs(player.session.now_s - share * player.end_s) < 1
            assert [node.problem for node in player.session.snapshot.nodes.values()] == [None]
    # getrusage would count the parent's memory at the fork.
    peak_mib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    began_s = time.perf_counter()
    with (
        path.open("rb") as file,
        zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True) as text,
    ):
        while text.read(2**20):
            pass
    unpacking_s = time.perf_counter() - began_s
    print(
        f"seeks: median {statistics.median(times_s):.2f} s, longest {max(times_s):.2f} s (at most 1),"
        f" {max(times_s) / unpacking_s:.2f} of unpacking the file; peak memory {peak_mib:.0f} MiB"
    )
    return max(times_s) < 1


def main(hours=24.0):
    with tempfile.TemporaryDirectory() as name:
        small = size_of_an_hour(Path(name))
        day = write_recording(Path(name) / "day", arrivals("underfilled", int(hours * 3600)), closed=False)
        print(f"{hours:g} hours from a killed recorder: {day.stat().st_size / 1e6:.0f} MB", flush=True)
        quick = subprocess.run([sys.executable, "-m", __spec__.name, "--seek", day]).returncode == 0
    return small and quick


if __name__ == "__main__":
    met = seeking(Path(sys.argv[2])) if sys.argv[1:2] == ["--seek"] else main(*map(float, sys.argv[1:]))
    sys.exit(not met)
