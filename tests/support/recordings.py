"""Recordings for tests and benchmarks."""

import zstandard

from nvtop_py.model.gpus import GpuLayout
from nvtop_py.model.host import HostLayout
from nvtop_py.model.messages import Hello, Layout, Sample
from nvtop_py.recording.file import RecordingFile
from nvtop_py.recording.recorder import Recorder
from nvtop_py.transport.stream import Arrival
from tests.support.simulation import START_S, WALL_S, arrivals


def write_recording(path, heard, closed=True, offset_s=WALL_S - START_S):
    """Each arrival is flushed alone. A recording that is not `closed` is what a killed recorder leaves."""
    file = RecordingFile(str(path))
    recorder = Recorder(file, offset_s)
    for arrival in heard:
        recorder.write([arrival])
    if closed:
        recorder.close()
    file.close()
    return path


def simulated_recording(path, scenario, seconds):
    return write_recording(path, arrivals(scenario, seconds))


def text_of(path):
    with zstandard.ZstdDecompressor().stream_reader(path.read_bytes(), read_across_frames=True) as reader:
        return reader.read()


def ticking(seconds, every_s=1, nodes=("a",)):
    """Empty samples whose `mono_s` is their second."""
    for node in nodes:
        yield Arrival(node, Hello(1, "0", node, "boot", every_s), 0)
        yield Arrival(node, Layout(gpus=GpuLayout(note="first"), host=HostLayout(cores=4)), 0)
    for second in range(0, seconds + 1, every_s):
        for node in nodes:
            if second == 30:
                yield Arrival(node, Layout(gpus=GpuLayout(note="second")), second)
            yield Arrival(node, Sample(second, 1e9 + second), second)


def seconds_in(recording, from_s=0):
    return [a.message.mono_s for a in recording.read(from_s) if isinstance(a.message, Sample)]


def without_report(path, copy):
    """Copies a recording up to its saved report, whose offset stands before the last 17 bytes."""
    data = path.read_bytes()
    assert data.endswith(b"nvtop-py report 1")
    copy.write_bytes(data[: int.from_bytes(data[-25:-17], "little")])
    return copy
