"""Recordings as other programs and the command line read them."""

import json
import re
import subprocess

import pytest

from nvtop_py.recording.recording import Recording
from tests.support.commands import nvtop_py
from tests.support.recordings import seconds_in, ticking, write_recording
from tests.support.requirements import program


@pytest.fixture(scope="module")
def five_minutes(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("files") / "five.jsonl.zst", ticking(300))


def test_the_zstd_command_gives_json_lines_that_begin_with_the_format(five_minutes):
    text = subprocess.run([program("zstd"), "-dc", five_minutes], capture_output=True, check=True).stdout
    lines = [json.loads(line) for line in text.splitlines()]
    assert (lines[0]["type"], lines[0]["format"], lines[0]["node"]) == ("hello", 1, "a")
    assert [line["mono_s"] for line in lines if line["type"] == "sample"] == list(range(301))


def test_damage_is_named_with_a_command_that_saves_what_came_before(five_minutes, tmp_path):
    data = bytearray(five_minutes.read_bytes())
    fourth_minute = [found.start() for found in re.finditer(b"nvtop-py index", data)][2]
    data[fourth_minute + 900] ^= 0x04
    (tmp_path / "it's bad").write_bytes(data)
    error = nvtop_py("report", "it's bad", status=1, cwd=tmp_path).stderr
    assert "is damaged" in error
    subprocess.run(error.split("`")[1], shell=True, check=True, cwd=tmp_path)
    assert seconds_in(Recording(tmp_path / "part.zst")) == list(range(180))


def test_a_missing_file_a_pipe_and_an_empty_folder_each_get_one_line(tmp_path):
    for path, words in (
        (tmp_path / "none", "No such file"),
        ("/dev/stdin", "pipe"),
        (tmp_path, "no recording"),
    ):
        error = nvtop_py("replay", path, "--json", status=1, input="").stderr
        assert (words in error, error.count("\n")) == (True, 1)
