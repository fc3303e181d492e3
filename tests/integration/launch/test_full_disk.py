"""A recording on a real file system that fills up, and later has room again."""

import subprocess
import sys

from tests.support.commands import NVTOP_PY, report
from tests.support.requirements import in_namespaces

JOB = """
import os, subprocess, sys, time, nvtop_py
subprocess.run("cat /dev/zero > small/filler", shell=True, stderr=subprocess.DEVNULL)
size = None
while size != (size := os.path.getsize("small/r")) or size % 4096:  # until its last page is used up
    nvtop_py.mark(os.urandom(100).hex())
    time.sleep(0.25)
nvtop_py.mark("while it is full")
time.sleep(2)
if sys.argv[1] == "freed":
    os.remove("small/filler")
    while os.path.getsize("small/r") == size:
        time.sleep(0.1)
"""


def recorded(tmp_path, ending):
    (tmp_path / "small").mkdir()
    run = [*NVTOP_PY, "run", "--interval=0.2", "--record=small/r", "--", sys.executable, "-c", JOB, ending]
    script = 'mount -t tmpfs -o size=256k none small && "$@" && cp small/r r'
    done = subprocess.run(in_namespaces(script, *run), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr, report(tmp_path / "r")


def test_the_recording_goes_on_and_names_its_gap(tmp_path):
    said, summary = recorded(tmp_path, "freed")
    assert "a full disk paused the recording" in " ".join(said.split())
    assert sum("the recording has a gap of" in warning for warning in summary["warnings"]) == 1
    assert (summary["exit_status"], summary["findings"]) == (0, [])
    assert "while it is full" in [entry["text"] for entry in summary["timeline"]]
    assert not any("cut off" in warning for warning in summary["warnings"])


def test_a_disk_that_stays_full_is_named_and_the_recording_opens(tmp_path):
    said, summary = recorded(tmp_path, "full")
    assert "stopped recording to small/r: No space left on device" in said
    assert any("cut off" in warning for warning in summary["warnings"])
