"""Recordings for tests and benchmarks."""

import zstandard

from nvtop_py.recording.file import RecordingFile
from nvtop_py.recording.recorder import Recorder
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
