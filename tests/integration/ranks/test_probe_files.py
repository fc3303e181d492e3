"""Finding, trusting and removing probe files, with files that the real probe wrote."""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvtop_py.collectors import probe_files
from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.processes.job_evidence import JOB_VARIABLES
from nvtop_py.collectors.processes.source import ProcessSource
from nvtop_py.collectors.ranks import mpi_file, probed_ranks
from nvtop_py.collectors.ranks.probed_ranks import ProbedRanks
from nvtop_py.collectors.source import Moment
from nvtop_py.model import ranks
from nvtop_py.model.messages import Layout
from tests.support.c_structs import field_offsets
from tests.support.mpi_installs import EVERY_MPI, MPICH_5
from tests.support.paths import ROOT
from tests.support.processes import eventually
from tests.support.rank_watch import RankWatch, counts, finished_jobs
from tests.support.requirements import in_namespaces, require_root

SOURCES = ROOT / "collectors" / "probes" / "mpi"


def folder():
    return Path(os.environ["NVTOP_PY_PROBE_DIR"])


def run_briefly():
    MPICH_5.run(1, MPICH_5.compile("mpi_awkward.c"), "plain")


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


@pytest.fixture(scope="module")
def real_files(tmp_path_factory):
    """The names and contents of the files of a finished two-rank job."""
    place = tmp_path_factory.mktemp("real")
    MPICH_5.run(2, MPICH_5.compile("mpi_every_call.c"), cwd=place, NVTOP_PY_PROBE_DIR=place)
    return {path.name: path.read_bytes() for path in sorted(place.glob("mpi-*"))}


def test_python_reads_the_layout_that_c_writes(tmp_path):
    header = (
        "magic header_version body_version pid pid_namespace start_ticks boot command launcher environment"
    )
    structs = {
        "probe_header": (probe_files.HEADER, header.split()),
        "rank_facts": (mpi_file.FACTS, mpi_file.MpiFacts._fields),
        "current_call": (mpi_file.CURRENT_CALL, mpi_file.CurrentCall._fields),
        "cell": (
            mpi_file.CELL,
            (*mpi_file.CellKind._fields, "bytes_unknown", "calls", "ticks", "bytes", "shortest"),
        ),
        "group": (mpi_file.GROUP, mpi_file.GroupCounts._fields),
        "run": (mpi_file.RUN, ("first", "count", "stride")),
        "path": (mpi_file.PATH, mpi_file.PathCounts._fields),
        "instance": (mpi_file.INSTANCE, ("group", "sequence", "weight_us")),
    }
    facts = {"MPI_FILE_VERSION": mpi_file.VERSION, "ANY_PEER": ranks.ANY_PEER, "NONE": ranks.NO_PEER}
    for name, (layout, fields) in structs.items():
        facts[f"sizeof(struct {name})"] = layout.size
        for field, offset in zip(fields, field_offsets(layout), strict=True):
            facts[f"offsetof(struct {name}, {field})"] = offset
    for part in ("threads", "cells", "groups", "runs", "instances", "names", "sent_bytes"):
        facts[f"offsetof(struct mpi_file, {part})"] = getattr(mpi_file, f"{part.split('_')[0].upper()}_AT")
    for name in (
        "LOCAL",
        "IO",
        "BY_SIZE",
        "MATCHED",
        "POLLED",
        "MIXED_SIZES",
        "SAMPLED_FROM_US",
        "MAX_PATHS",
        "MAX_SITES",
    ):
        facts[name] = getattr(mpi_file, name)
    for name in ("MAGIC", "HEADER_VERSION", "HEADER_BYTES"):
        facts[f"PROBE_{name}"] = getattr(probe_files, name)
    claims = "".join(f'_Static_assert({c} == {python}, "{c}");\n' for c, python in facts.items())
    (tmp_path / "claims.c").write_text(f'#include "probe_file.h"\n#include "mpi_file.h"\n{claims}')
    subprocess.run(
        ["cc", "-fsyntax-only", f"-I{SOURCES}", f"-I{SOURCES}/../shared", tmp_path / "claims.c"], check=True
    )


def test_the_probe_keeps_every_variable_that_names_a_job():
    listed = re.search(
        r"job_variables\[\] = \{(.*?)\}", (SOURCES / "../shared/probe_file.c").read_text(), re.DOTALL
    )
    assert set(re.findall(r'"(\w+)"', listed[1])) == set(JOB_VARIABLES)


def watch_with_processes():
    watch = RankWatch()
    watch.collectors["node0"].close()
    watch.collectors["node0"] = Collector(
        local_hello(1.0), {"processes": ProcessSource(), "ranks": ProbedRanks()}
    )
    return watch


@pytest.mark.parametrize("mpi", EVERY_MPI, ids=str)
def test_a_dead_rank_has_the_job_that_it_had_alive(mpi, tmp_path):
    with watch_with_processes() as watch, mpi.start(1, mpi.compile("mpi_awkward.c"), "idle", cwd=tmp_path):

        def processes():
            return watch.session.snapshot.nodes["node0"].processes

        try:
            job = watch.until(lambda job: job.members.infos[0].pid in processes().by_pid)
        finally:
            (tmp_path / "finish").touch()
    (dead,) = finished_jobs()
    assert dead.members.id == processes().by_pid[job.members.infos[0].pid].job


def test_a_job_in_its_own_namespaces_is_seen_from_the_host(tmp_path):
    program = MPICH_5.command(1, MPICH_5.compile("mpi_awkward.c"), "idle")
    command = in_namespaces('mount -t tmpfs none /dev/shm && "$@"', *program)
    environment = MPICH_5.environment(probed=True, NVTOP_PY_PROBE_DIR="", NVTOP_PY_RUN=tmp_path.name)

    def mine():
        return [job for job in watch.session.snapshot.ranks.jobs if job.members.run == tmp_path.name]

    with (
        watch_with_processes() as watch,
        subprocess.Popen(command, env=environment, cwd=tmp_path) as container,
    ):
        try:
            while not mine() and container.poll() is None:
                watch.tick(0.1)
            (job,) = mine()
            assert Path(f"/proc/{job.members.infos[0].pid}/cwd").resolve() == tmp_path
            assert Path(f"/proc/{job.members.infos[0].pid}/comm").read_text() == "mpi_awkward\n"
        finally:
            (tmp_path / "finish").touch()
        container.wait()
        watch.tick()
        (job,) = mine()
    assert (job.states, counts(job)["Allreduce"]) == ("e", (1, 4))


def test_files_are_private_to_their_user(monkeypatch):
    monkeypatch.setenv("NVTOP_PY_PROBE_DIR", str(folder() / "new"))
    run_briefly()
    assert [path.stat().st_mode & 0o077 for path in (folder(), *folder().iterdir())] == [0, 0]


@pytest.mark.parametrize("sweep", [run_briefly, finished_jobs], ids=["probe", "collector"])
def test_a_file_goes_a_minute_after_its_writer(sweep, tmp_path):
    with MPICH_5.start(1, MPICH_5.compile("mpi_awkward.c"), "die") as launcher:
        launcher.communicate()
    (killed,) = folder().iterdir()
    with RankWatch() as watch, MPICH_5.start(1, MPICH_5.compile("mpi_awkward.c"), "idle", cwd=tmp_path):
        try:
            while not watch.session.snapshot.ranks.running():
                watch.tick(0.05)
            (living,) = set(folder().iterdir()) - {killed}
            notes = folder() / "mpi-notes"
            notes.touch(0o400)
            age(living, 3600), age(notes, 3600), age(killed, 50)
            sweep()
            assert killed.exists()
            age(killed, 61)
            sweep()
            assert (killed.exists(), living.exists(), notes.exists()) == (False, True, True)
        finally:
            (tmp_path / "finish").touch()


def test_a_finished_job_leaves_the_stream_but_not_the_history(monkeypatch):
    monkeypatch.setattr(probed_ranks, "LINGER_S", 0)
    run_briefly()
    with RankWatch() as watch:
        descriptors = len(os.listdir("/proc/self/fd"))
        watch.until(lambda _: not watch.session.snapshot.nodes["node0"].layout.ranks.ranks)
        watch.tick()
        assert len(os.listdir("/proc/self/fd")) == descriptors
    assert counts(watch.job)["Allreduce"] == (1, 4)


@pytest.mark.parametrize("kind", ["symlink", "hard link", "pipe", "folder", "another user's"])
def test_only_plain_files_of_the_folders_owner_are_read(kind, real_files, tmp_path):
    name, content = next(iter(real_files.items()))
    path, elsewhere = folder() / name, tmp_path / "elsewhere"
    elsewhere.write_bytes(content)
    if kind == "another user's":
        require_root()
        os.chown(elsewhere.rename(path), 12345, 12345)
    else:
        makers = {"symlink": os.symlink, "hard link": os.link}
        makers[kind](elsewhere, path) if kind in makers else os.mkfifo(
            path
        ) if kind == "pipe" else path.mkdir()
    assert finished_jobs() == []


def test_a_file_of_another_version_is_named_and_not_misread(real_files):
    name, content = next(iter(real_files.items()))
    (folder() / name).write_bytes(content[:12] + b"\x63\0\0\0" + content[16:])
    with RankWatch() as watch:
        watch.tick()
    assert watch.session.snapshot.ranks.jobs == []
    assert "another version" in watch.session.snapshot.nodes["node0"].layout.ranks.note


def damage_at(start, length):
    values = st.sampled_from([b"\0" * 8, b"\xff" * 8, b"\xff" * 7 + b"\x7f", b"\1"]) | st.binary(max_size=8)
    return st.tuples(st.integers(0, length // 4).map(lambda word: start + 4 * word), values)


BODY = probe_files.HEADER_BYTES
PARTS = ("THREADS", "CELLS", "GROUPS", "RUNS", "INSTANCES", "NAMES", "SENT")
DAMAGE = st.lists(
    st.one_of(
        damage_at(0, 120),
        damage_at(BODY, mpi_file.FACTS.size),
        *(damage_at(BODY + getattr(mpi_file, f"{part}_AT"), 80) for part in PARTS),
    ),
    max_size=6,
)


@settings(max_examples=300)
@given(before=DAMAGE, during=DAMAGE, cut_to=st.none() | st.integers(0, 170_000))
def test_a_damaged_file_costs_no_other_rank_its_figures(real_files, before, during, cut_to):
    (name, content), (sound_name, sound) = real_files.items()
    for path in folder().iterdir():
        path.unlink()
    (folder() / sound_name).write_bytes(sound)
    # Named after this process, the file has a living writer and is read again each tick.
    start_ticks = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]
    living = folder() / f"mpi-{name.split('-')[1]}-{os.getpid()}-{start_ticks}"
    with living.open("wb", buffering=0) as file, RankWatch() as watch:
        file.write(content)
        for damage in (before, during):
            for offset, garbage in damage:
                os.pwrite(file.fileno(), garbage, offset)
            watch.tick()
        file.truncate(cut_to)
        watch.tick()
    sound_pid = int(sound_name.split("-")[2])
    (job,) = (
        job
        for job in watch.session.snapshot.ranks.jobs
        if sound_pid in [info.pid for info in job.members.infos]
    )
    assert counts(job)["Comm_dup"][0] >= 1
    assert job.last_mpi(3).shape[1] == len(job.members.ranks)


def test_children_that_outlive_their_ranks_are_no_second_job(tmp_path):
    source = ProcessSource()
    program = MPICH_5.compile("mpi_awkward.c")
    with MPICH_5.start(2, program, "orphans", cwd=tmp_path, NVTOP_PY_RUN=tmp_path.name) as launcher:
        try:
            assert launcher.stdout.readline() == "sum 4\n"
            eventually(lambda: [job.states for job in finished_jobs()] == ["ee"])
            listed = source.read(Moment(time.monotonic(), time.time(), True, Layout())).layout.processes
        finally:
            (tmp_path / "finish").touch()
    assert [process for process in listed if process.run == tmp_path.name and process.rank is not None] == []
