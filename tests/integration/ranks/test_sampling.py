"""Jobs that were started without the probe."""

import array
import errno
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.ranks import perf_events, sampling
from nvtop_py.collectors.ranks.code_map import CodeMap
from nvtop_py.collectors.ranks.perf_events import ADDRESS_WORD, RING_SAMPLES, SAMPLE_WORDS, ThreadSampler
from nvtop_py.widgets.panes.ranks.pane import RanksPane
from tests.support.job_json import job_json
from tests.support.job_watch import JobWatch
from tests.support.mpi_installs import INTEL_MPI, MPICH_4, MPICH_5, OPEN_MPI_4, OPEN_MPI_5
from tests.support.simulation import drawn

WINDOW_CPU_S = 16.0  # of both ranks together. With 800 samples of each, chance alone gives under 2 points


@pytest.fixture
def permitted():
    try:
        ThreadSampler(os.getpid()).close()
    except OSError as error:
        pytest.skip(f"needs the right to sample: {perf_events.refusal(error, own_process=True)}")


def refuse(monkeypatch, refused, number=errno.EACCES):
    """The kernel as it answers other users, or under other settings."""
    real = perf_events._open_event

    def opened(thread, period_ns, shape, excluded):
        if refused(excluded):
            raise OSError(number, os.strerror(number))
        return real(thread, period_ns, shape, excluded)

    monkeypatch.setattr(perf_events, "_open_event", opened)


def start_steady(watch, mpi, tmp_path, *work_ms, probed=False, prefix=()):
    """Returns a reader of the job's own timers: the ranks' CPU times inside MPI, and in all."""
    timers = tmp_path / "timers"
    timers.write_bytes(bytes(24 * len(work_ms)))
    watch.start(mpi, len(work_ms), *prefix, mpi.compile("steady.c"), timers, *work_ms, probed=probed)
    watch.until(lambda: np.fromfile(timers)[1::3].all() and watch.jobs())

    def read():
        pids, finished_s, entered_s = np.fromfile(timers).reshape(-1, 3).T
        schedstats = [Path(f"/proc/{pid:.0f}/schedstat").read_text() for pid in pids]
        cpu_s = np.array([int(text.split()[0]) for text in schedstats]) / 1e9
        return finished_s + np.where(entered_s > 0, cpu_s - entered_s, 0), cpu_s

    return read


def shown(watch, width=300):
    pane = RanksPane(None)
    pane.preferred_run = watch.variables["NVTOP_PY_RUN"]
    return drawn(pane, watch.session, width, 6, zoomed=False)


@pytest.mark.alone  # on crowded cores a tick holds few samples, which weigh as much as a full tick's
@pytest.mark.parametrize(
    ("mpi", "privileged", "speed"),
    [
        (MPICH_5, True, 4),
        (MPICH_5, False, 1),
        (OPEN_MPI_5, False, 4),
        (OPEN_MPI_4, False, 4),
        (MPICH_4, False, 4),
        (INTEL_MPI, False, 4),
    ],
    ids=str,
)
def test_sampled_shares_are_within_five_points_of_the_ranks_own_timers(
    mpi, privileged, speed, permitted, tmp_path, monkeypatch
):
    """Samples are taken only while a rank is on a core, so the truth is each tick's share of CPU time.

    At a higher `speed` the sampler and the ticks go faster, so as many samples take less time.
    """
    monkeypatch.setattr(sampling, "PERIOD_NS", perf_events.PERIOD_NS // speed)
    monkeypatch.setattr(JobWatch, "PAUSE_S", JobWatch.PAUSE_S / speed)
    if not privileged:
        refuse(monkeypatch, lambda excluded: not excluded)
    with JobWatch(interval_s=1 / speed) as watch:
        timers_s = start_steady(watch, mpi, tmp_path, 13, 37)
        watch.until(lambda: watch.jobs()[0].source == "sampled" and watch.jobs()[0].live.sum() == 2)
        readings = [(time.monotonic(), *timers_s())]

        def long_enough():
            readings.append((time.monotonic(), *timers_s()))
            return (readings[-1][2] - readings[0][2]).sum() >= WINDOW_CPU_S / speed

        watch.until(long_enough, timeout_s=240)
        span_s, mpi_s, cpu_s = (np.diff(column, axis=0) for column in zip(*readings, strict=True))
        truth = [
            100 * np.average(inside_s[ran_s > 0] / ran_s[ran_s > 0], weights=span_s[ran_s > 0]).item()
            for inside_s, ran_s in zip(mpi_s.T, cpu_s.T, strict=True)
        ]
        job = job_json(watch.jobs(span_s.sum())[0])
        sampled = [rank["mpi_pct"] for rank in job["ranks"]]
        print(mpi, "own timers", truth, "sampled", sampled)
        assert sampled == pytest.approx(truth, abs=5)
        assert (job["source"], job["straggler"], job["imbalance_pct"]) == ("sampled", 1, None)
        assert shown(watch).startswith("sampled")


def test_ranks_under_the_probe_are_neither_sampled_nor_listed_twice(tmp_path):
    with JobWatch() as watch:
        start_steady(watch, MPICH_5, tmp_path, 5, 10, probed=True)
        watch.until(lambda: watch.jobs()[0].watched_s > 1)
        (job,) = watch.jobs()
        listed = [
            info for info in watch.session.snapshot.nodes["node"].layout.ranks.ranks if info.run == job.run
        ]
        assert [(info.rank, info.source) for info in listed] == [(0, "probe"), (1, "probe")]


def test_the_shell_that_outlives_a_probed_rank_does_not_take_its_place():
    script = f"{MPICH_5.python} -c 'from mpi4py import MPI; MPI.COMM_WORLD.Barrier()'; sleep 60"
    with JobWatch() as watch:
        watch.start(MPICH_5, 2, "sh", "-c", script)

        def histories():
            return [
                job
                for job in watch.session.snapshot.ranks.jobs
                if job.members.run == watch.variables["NVTOP_PY_RUN"]
            ]

        watch.until(lambda: histories() and histories()[0].states == "ee")
        probed = set(histories()[0].members.infos)
        watch.until(lambda: probed.isdisjoint(watch.session.snapshot.nodes["node"].layout.ranks.ranks))
        watch.tick()
        assert [(job.members.source, job.states) for job in histories()] == [("probe", "ee")]


def unmeasured(watch, words):
    job = watch.until(lambda: next((job for job in watch.jobs() if words in " ".join(job.notes)), None))
    assert (job.source, job.mpi_pct, job.straggler) == (None, None, None)
    assert all(rank["mpi_pct"] is None for rank in job_json(job)["ranks"])
    assert words[1:] in shown(watch)
    return job


def test_ranks_that_sleep_are_unknown_and_not_zero(permitted):
    with JobWatch() as watch:
        watch.start(MPICH_5, 2, MPICH_5.compile("stories.c"), "none", probed=False)
        unmeasured(watch, "sleep rather than spin")


def test_a_rank_that_sleeps_while_another_spins_is_the_straggler_with_a_caveat(permitted):
    with JobWatch() as watch:
        watch.start(MPICH_5, 2, MPICH_5.compile("stories.c"), "absent", probed=False)
        watch.until(
            lambda: any(job.straggler == 1 and "asleep" in " ".join(job.notes) for job in watch.jobs())
        )


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (errno.EPERM, "sampling is not permitted"),
        (errno.ENOSYS, "cannot sample"),
        (errno.EMFILE, "ulimit -n"),
    ],
)
def test_a_refusal_to_sample_is_explained(number, words, monkeypatch):
    refuse(monkeypatch, lambda _: True, number)
    with JobWatch() as watch:
        watch.start(MPICH_5, 2, MPICH_5.compile("stories.c"), "none", probed=False)
        unmeasured(watch, words)


def test_sampling_can_be_switched_off():
    with JobWatch(sampling=False) as watch:
        watch.start(MPICH_5, 2, MPICH_5.compile("stories.c"), "none", probed=False)
        unmeasured(watch, "switched off")


def test_torchruns_ranks_are_listed_though_nothing_measures_them():
    with JobWatch() as watch:
        for rank in "01":
            variables = {
                "RANK": rank,
                "WORLD_SIZE": "2",
                "MASTER_ADDR": "localhost",
                "MASTER_PORT": str(os.getpid()),
            }
            command = [sys.executable, "-c", "import time; time.sleep(100)"]
            watch.processes.append(subprocess.Popen(command, env=watch.environment | variables))
        watch.until(lambda: watch.jobs() and len(watch.jobs()[0].ranks) == 2)
        job = unmeasured(watch, "no MPI library")
        assert job.members.pids == [process.pid for process in watch.processes]


def test_status_samples_a_job_without_any_privilege(permitted, tmp_path):
    # Root without its capabilities is held to perf_event_paranoid like anyone else.
    plain = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 and shutil.which("setpriv") else []
    with JobWatch() as watch:
        start_steady(watch, MPICH_5, tmp_path, 2, 40, prefix=plain)
        command = [*plain, sys.executable, "-m", "nvtop_py", "status", "--json", "--window", "3"]
        status = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        (job,) = (job for job in status["jobs"] if job["id"] == watch.jobs()[0].id)
        assert (job["source"], job["straggler"]) == ("sampled", 1)


def test_a_ring_that_overflowed_gives_whole_samples_again(permitted):
    def spin(seconds):
        until_s = time.thread_time() + seconds
        while time.thread_time() < until_s:
            sum(range(1000))

    sampler = ThreadSampler(os.getpid(), period_ns=200_000)
    spin(0.2)
    assert RING_SAMPLES - 2 <= len(sampler.drain()) / SAMPLE_WORDS <= RING_SAMPLES
    spin(0.02)
    samples = sampler.drain()
    sampler.close()
    counts = CodeMap(proc_files.read_mappings("self")).classify(samples)
    assert len(samples) % SAMPLE_WORDS == 0
    assert counts.samples >= 50 and counts.unmapped == 0


def test_a_sample_in_the_c_library_belongs_to_its_caller(monkeypatch):
    maps = (
        b"1000-2000 r-xp 00000000 08:01 1   /home/me/my app\n"
        b"3000-4000 r-xp 00000000 08:01 2   /opt/lib/libmpi.so.40 (deleted)\n"
        b"4000-5000 rw-p 00000000 08:01 2   /opt/lib/libmpi.so.40 (deleted)\n"
        b"5000-6000 r-xp 00000000 08:01 3   /usr/lib/libc.so.6\n"
        b"6000-7000 r-xp 00000000 08:01 4   /usr/lib/libmpir.so.23\n"
    )
    monkeypatch.setattr(proc_files, "read", lambda pid, name: maps)
    code = CodeMap(proc_files.read_mappings(1))

    def in_mpi(address, *stack):
        words = [0] * ADDRESS_WORD + [address, 80, *stack]
        return code.classify(array.array("Q", words + [0] * (SAMPLE_WORDS - len(words)))).in_mpi

    assert [in_mpi(0x1500), in_mpi(0x3500), in_mpi(0x6500), in_mpi(0x1500, 0x3500)] == [0, 1, 0, 0]
    assert in_mpi(0x5500, 7, 0x3500, 0x1500) == 1
    assert in_mpi(0x5500, 7, 7, 7, 0x3500, 0x1500) == 0, "left on the stack by an earlier call"
    assert in_mpi(0x5500, 0x4500, 0x1500, 0x3500) == 0
