"""`nvtop_py.mark` from real processes."""

import contextlib
import os
import random
import subprocess
import sys
from pathlib import Path

import nvtop_py
from nvtop_py.collectors.mark_reader import MAX_PER_TICK, MarkReader
from nvtop_py.core.marks import list_pipes, pipe_folder
from nvtop_py.model.processes import ProcessInfo
from tests.support import commands
from tests.support.mpi_installs import MPICH_5

JOB = """
import time, nvtop_py
from mpi4py import MPI
for epoch in range(2):
    time.sleep(1.5)
    MPI.COMM_WORLD.Barrier()
    nvtop_py.mark(f"epoch {epoch}")
    if MPI.COMM_WORLD.rank == 0: print(time.time())
"""


def test_the_marks_of_a_job_are_on_its_timeline_once_and_on_time(tmp_path):
    job = MPICH_5.command(2, MPICH_5.python, "-c", JOB)
    times_s = commands.nvtop_py("run", "--record", tmp_path / "r", "--", *job).stdout.split()
    marks = [entry for entry in commands.report(tmp_path / "r")["timeline"] if entry["kind"] == "mark"]
    assert [mark["text"] for mark in marks] == ["epoch 0", "epoch 1"]
    assert all(abs(mark["wall_s"] - float(at_s)) < 1 for mark, at_s in zip(marks, times_s, strict=True))
    assert " mark      epoch 0" in commands.nvtop_py("report", tmp_path / "r").stdout


def test_a_mark_imports_nothing_else():
    program = "import os, sys, time; before = set(sys.modules); import nvtop_py; nvtop_py.mark('x')\n"
    program += "print(*sorted(set(sys.modules) - before))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("nvtop_py nvtop_py.core nvtop_py.core.marks\n", "")


def own_marks(reader):
    return [event.text for event in reader.read(()) if event.code == os.getpid()]


def test_every_collector_gets_a_mark_and_a_flood_neither_waits_nor_gets_through():
    first, second = MarkReader(), MarkReader()
    try:
        nvtop_py.mark("a\tb\nc \udcff" + "é" * 5000)
        assert own_marks(first) == own_marks(second) == ["a\tb c ?" + "é" * 193]
        for step in range(5000):
            nvtop_py.mark(step)
        *kept, rest = own_marks(first)
        assert (kept, rest.startswith("(at least ")) == (list(map(str, range(MAX_PER_TICK))), True)
        assert own_marks(first) == []
    finally:
        first.close()
        second.close()


def test_marks_past_the_limit_are_counted_and_a_label_that_fails_does_not_raise():
    class Broken:
        def __str__(self):
            raise ValueError

    with contextlib.closing(MarkReader()) as reader:
        for step in range(100):
            nvtop_py.mark(f"step {step}")
        assert own_marks(reader)[31:] == ["step 31", "(68 more, past the limit of 32 marks in a sample)"]
        nvtop_py.mark(Broken())
        assert own_marks(reader) == ["<Broken>"]


def test_one_process_speaks_for_each_job_whichever_sets_the_mark_first():
    jobs = {11: "a", 12: "a", 13: "a", 21: "b", 22: "b", 31: None, 32: None}
    processes = [ProcessInfo(pid, job=job) for pid, job in jobs.items()]
    pids, shuffle = [*jobs, 41, 42], random.Random(0).shuffle  # the last two are not watched
    others = set(list_pipes()) if os.path.isdir(pipe_folder()) else set()
    with contextlib.closing(MarkReader()) as reader:
        (pipe,) = set(list_pipes()) - others
        for count in range(1, 10):
            shuffle(pids)
            Path(pipe).write_text("".join(f"1\t{pid}\t\tstep\n" for pid in pids))
            counts = {event.code: event.count for event in reader.read(processes)}
            assert counts == dict.fromkeys([11, 21, 31, 32, 41], count)


def test_the_pipe_of_a_killed_collector_does_no_harm_and_is_removed():
    MarkReader().close()
    os.mkfifo(left := f"{pipe_folder()}/left-by-{os.getpid()}")
    nvtop_py.mark("nobody reads this")
    MarkReader().close()
    assert not os.path.exists(left)
