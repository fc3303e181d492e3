"""The file format: what is written is read back, and what is wrong with a file is said."""

import codecs
import json
import random
import re
import struct
import tracemalloc

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from nvtop_py.core.errors import UserError
from nvtop_py.model.encoding import encode
from nvtop_py.model.messages import Event, Hello, Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout
from nvtop_py.recording.file import RecordingFile
from nvtop_py.recording.recorder import Recorder
from nvtop_py.recording.recording import Recording
from nvtop_py.transport.stream import Arrival
from tests.support.recordings import seconds_in, text_of, ticking, write_recording
from tests.support.simulation import arrivals


def refusal(path):
    with pytest.raises(UserError) as raised:
        recording = Recording(path)
        recording.verify()
        list(recording.read())
    assert path.name in str(raised.value)
    return str(raised.value)


@pytest.fixture(scope="module")
def five_minutes(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("files") / "five.jsonl.zst", ticking(300))


def test_every_message_comes_back_once_from_its_node_at_its_time(tmp_path):
    heard = [*arrivals("underfilled", 70), Arrival("sim-01", Event("xid", 5.0, "a\nb", "GPU-0", 79), 1071.0)]
    recording = Recording(write_recording(tmp_path / "tour.zst", heard))
    read = list(recording.read())
    assert [arrival[:2] for arrival in read] == [arrival[:2] for arrival in heard]
    assert [a.viewer_s for a in read] == pytest.approx([a.viewer_s - 1000 for a in heard], abs=1e-3)
    assert recording.warnings == []


def test_reading_from_the_middle_starts_with_the_hello_and_every_part_of_the_layout(five_minutes):
    hello, layout, sample, *_ = (arrival.message for arrival in Recording(five_minutes).read(199.5))
    assert (hello.host, layout.gpus.note, layout.host.cores, sample.mono_s) == ("a", "second", 4, 200)


def test_a_node_that_was_lost_is_still_lost_after_a_seek(tmp_path):
    heard = list(ticking(200))
    heard.insert(10, Arrival("b", Event("lost", 0, "refused the key"), 7))
    read = Recording(write_recording(tmp_path / "r", heard)).read(150)
    assert [(a.node, a.message.text) for a in read if isinstance(a.message, Event)] == [
        ("b", "refused the key")
    ]


@pytest.mark.parametrize("closed", [True, False])
def test_a_seek_in_a_day_reads_only_the_minute_it_needs(tmp_path, closed):
    path = write_recording(tmp_path / "day", ticking(86_400, every_s=20), closed)
    data = bytearray(path.read_bytes())
    # Spoil the data of every hour but the 20th, sparing the index frames.
    indexes = [found.start() for found in re.finditer(b"nvtop-py index", data)]
    for index in indexes[1 : 19 * 60] + indexes[21 * 60 : -1]:
        data[index - 30 : index - 10] = bytes(20)
    path.write_bytes(data)
    recording = Recording(path)
    first = next(a for a in recording.read(72_030) if isinstance(a.message, Sample))
    assert (first.message.mono_s, recording.end_s) == (72_040, pytest.approx(86_400, abs=0.01))
    assert bool(recording.warnings) != closed


def test_an_old_file_is_emptied_by_the_first_write_and_not_by_opening(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.write_text("last night's run")
    for path in (old, new):
        RecordingFile(str(path), overwrite=True).discard()
    assert (old.read_text(), new.exists()) == ("last night's run", False)
    file = RecordingFile(str(old), overwrite=True)
    file.append(b"to")
    file.append(b"day")
    file.close()
    assert old.read_text() == "today"


def test_a_cut_anywhere_keeps_every_sample_that_was_written_whole(tmp_path):
    file = RecordingFile(str(tmp_path / "whole"))
    recorder, sizes = Recorder(file, 1e9), []
    for arrival in ticking(130):
        recorder.write([arrival])
        sizes += [file.size_bytes] * isinstance(arrival.message, Sample)
    recorder.close()
    data = (tmp_path / "whole").read_bytes()
    around_chunks = [*range(sizes[59], sizes[60] + 1), *range(sizes[-1], len(data))]
    for size in around_chunks + random.Random(1).sample(range(sizes[0], len(data)), 100):
        (tmp_path / "cut").write_bytes(data[:size])
        recording = Recording(tmp_path / "cut")
        recording.verify()
        assert seconds_in(recording) == [second for second, end in enumerate(sizes) if end <= size]
        assert "cut off" in recording.warnings[0]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: zstandard.compress(text, 19),
        lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n\r\n"),
        lambda text: text.decode().encode("utf-16"),
        lambda text: text.rstrip(),
    ],
    ids=["unpacked", "packed again", "notepad", "powershell", "no last newline"],
)
def test_a_copy_that_was_unpacked_or_saved_again_reads_the_same(five_minutes, tmp_path, saved):
    (tmp_path / "copy").write_bytes(saved(text_of(five_minutes)))
    copy = Recording(tmp_path / "copy")
    assert (list(copy.read()), copy.warnings) == (list(Recording(five_minutes).read()), [])
    assert seconds_in(copy, 297.5) == [298, 299, 300]


def test_the_output_of_collect_is_a_recording_too(tmp_path):
    messages = [arrival.message for arrival in ticking(3)] + [Event("ended", 1e9 + 3)]
    (tmp_path / "collected").write_bytes(b"".join(map(encode, messages)))
    recording = Recording(tmp_path / "collected")
    assert [(a.node, a.viewer_s) for a in recording.read()] == [("a", at_s) for at_s in (0, 0, 0, 1, 2, 3, 3)]
    assert recording.warnings == []


def test_fields_messages_and_events_of_a_later_release_are_ignored(five_minutes, tmp_path):
    lines = [json.loads(line) | {"novel": [{"x": 1}]} for line in text_of(five_minutes).splitlines()]
    lines[1]["gpus"]["novel"] = 1
    lines[5:5] = [{"type": "novel", "kind": []}, {"type": "event", "kind": "novel", "wall_s": 0, "node": "a"}]
    (tmp_path / "later").write_bytes(zstandard.compress("\n".join(map(json.dumps, lines)).encode()))
    assert list(Recording(tmp_path / "later").read()) == list(Recording(five_minutes).read())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (zstandard.compress(b""), "before its first sample"),
        (zstandard.FRAME_HEADER, "before its first sample"),
        (b"GPU 0: NVIDIA A100\n", "no nvtop-py recording"),
        (b'{"type": "FeatureCollection"}\n', "no nvtop-py recording"),
        (random.Random(1).randbytes(5000), "no nvtop-py recording"),
        (zstandard.compress(b"a,b\n1,2\n"), "no nvtop-py recording"),
        (zstandard.compress(b"[" * 100_000 + b"\n"), "no nvtop-py recording"),
        (zstandard.compress(b'{"type":"hello","format":2,"host":{}}\n'), "newer format version 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_use_is_named_for_what_it_is(tmp_path, content, words):
    (tmp_path / "bad").write_bytes(content)
    assert words in refusal(tmp_path / "bad")


@pytest.mark.parametrize(("filler", "words"), [(b"x", "limit of 16 MiB"), (b"\n", "blank lines")])
def test_a_small_file_that_unpacks_to_gigabytes_is_refused_in_little_memory(tmp_path, filler, words):
    start = b"".join(encode(arrival.message) for arrival in ticking(1))
    (tmp_path / "bomb").write_bytes(zstandard.compress(start) + zstandard.compress(filler * 2**26) * 200)
    tracemalloc.start()
    message = refusal(tmp_path / "bomb")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert words in message
    assert peak_bytes < 100 * 2**20


def hellos(names):
    start = b"".join(encode(arrival.message) for arrival in ticking(1))
    return zstandard.compress(start + b"".join(encode(Hello(1, "0", name, "")) for name in names))


def test_a_small_file_of_countless_nodes_is_refused_when_it_is_opened(tmp_path):
    (tmp_path / "crowd").write_bytes(hellos(f"n{number}" for number in range(100_000)))
    with pytest.raises(UserError, match="limit of 8,192 nodes"):
        Recording(tmp_path / "crowd")


def test_the_files_of_a_folder_share_the_limit_on_nodes(tmp_path):
    (tmp_path / "first").write_bytes(hellos(f"n{number}" for number in range(8191)))
    assert Recording(tmp_path).end_s == 1
    (tmp_path / "second").write_bytes(hellos(["one-more"]))
    with pytest.raises(UserError, match="limit of 8,192 nodes"):
        Recording(tmp_path)


def test_a_huge_node_name_is_refused(tmp_path):
    (tmp_path / "long").write_bytes(hellos(["n" * 2**20]))
    assert "limit of 1,024 characters" in refusal(tmp_path / "long")


@pytest.mark.parametrize("time_s", [1e300, -1e300])
@pytest.mark.parametrize(
    "message",
    [
        lambda time_s: Sample(time_s, 1e9),
        lambda time_s: Sample(2, time_s),
        lambda time_s: Event("xid", time_s),
        lambda time_s: Hello(1, "0", "a", "boot", time_s),
        lambda time_s: Layout(processes=ProcessLayout((ProcessInfo(1, started_wall_s=time_s),))),
    ],
)
def test_a_time_that_no_calendar_holds_is_refused_with_its_field(tmp_path, message, time_s):
    path = write_recording(tmp_path / "r", [*ticking(1), Arrival("a", message(time_s), 2)])
    assert re.search(r"is damaged .*\$\.\S*_s`", refusal(path))


def test_a_wrong_time_in_the_index_does_not_hide_the_first_minute(five_minutes, tmp_path):
    second_chunk_s = struct.pack("<d", Recording(five_minutes).wall_s + 60)
    (tmp_path / "bad").write_bytes(five_minutes.read_bytes().replace(second_chunk_s, struct.pack("<d", 1)))
    assert "index has a wrong time" in refusal(tmp_path / "bad")


@settings(max_examples=300)
@given(st.data())
def test_no_changed_byte_gives_wrong_data_or_a_crash(five_minutes, data):
    spoilt = bytearray(five_minutes.read_bytes())
    spoilt[data.draw(st.integers(0, len(spoilt) - 1))] ^= data.draw(st.integers(1, 255))
    path = five_minutes.with_name("spoilt")
    path.write_bytes(spoilt)
    try:
        recording = Recording(path)
        recording.verify()
        seconds = seconds_in(recording)
    except UserError:
        return
    assert seconds == list(range(len(seconds) if recording.warnings else 301))
