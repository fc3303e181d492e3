"""A job's step, its pace, and what is told when it slows, on a made-up clock."""

import random

import pytest
from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.model.gpus import GpuUser
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.pace.counters import Count
from nvtop_py.pace.step import find_step
from nvtop_py.session.session import Session
from tests.support.paced_jobs import PIDS, SOLVER, WALL_S, PacedJob, Stretch, doing
from tests.support.simulation import arrivals, simulate

GOOD = Stretch(60)
SLOW = Stretch(30, 0.125, stacks=(doing(solve=0.8, scan_history=0.2),) * 2)


@pytest.mark.parametrize("step_s", [0.004, 0.1, 0.23, 0.9, 3.7])
def test_the_step_is_found_within_one_per_cent(step_s):
    job = PacedJob(Stretch(max(60, int(60 * step_s)), step_s, jitter=0.01))
    assert job.pace.recently.step_s == pytest.approx(step_s, rel=0.01)
    assert job.pace.whole_run.step_s == pytest.approx(step_s, rel=0.01)
    assert (job.pace.recently.pace_source, job.pace.whole_run.pace_pct) == (
        "calls",
        pytest.approx(100, abs=3),
    )


def test_a_collective_for_logging_now_and_then_is_not_the_step():
    def reading(at_s):
        steps = {("AllReduce", 20): 10 * at_s, ("Broadcast", 3): at_s // 2}
        steps |= {("AllGather", size): 30 * at_s for size in range(4)}
        return {what: Count(at_s, count, at_s) for what, count in steps.items()}

    times_s = range(0, 60, 2)
    assert find_step(times_s, [*map(reading, times_s)], "calls") == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize(("unmarked_s", "source"), [(25, "marks"), (90, "calls")])
def test_a_report_keeps_the_step_of_the_marks_unless_they_have_long_stopped(unmarked_s, source):
    pace = PacedJob(Stretch(40, marking=PIDS[:1]), Stretch(unmarked_s)).pace
    assert (pace.recently.pace_source, pace.whole_run.pace_source) == ("calls", source)


@pytest.mark.parametrize("stray_s", range(0, 30, 3))
def test_another_ranks_mark_that_a_tick_has_cut_off_changes_neither_step_nor_pace(stray_s):
    before, after = Stretch(stray_s, marking=PIDS[:1]), Stretch(39 - stray_s, marking=PIDS[:1])
    pace = PacedJob(before, Stretch(1, marking=PIDS), after).pace
    assert pace == PacedJob(Stretch(40, marking=PIDS[:1])).pace
    assert pace.whole_run.pace_source == "marks"


def test_the_step_of_the_marks_is_found_soon_although_another_rank_set_the_first():
    pace = PacedJob(Stretch(5, marking=PIDS[1:]), Stretch(6, marking=PIDS[:1])).pace
    assert (pace.recently.pace_source, pace.recently.step_s) == ("marks", pytest.approx(0.1, rel=0.03))


def test_a_job_that_stands_still_has_no_step():
    assert PacedJob(GOOD, Stretch(6, calls={})).pace.recently.step_s is None


def test_where_nothing_repeats_the_pace_is_unknown():
    figures = PacedJob(Stretch(40, calls={})).pace.recently
    assert (figures.step_s, figures.pace_pct, figures.pace_source) == (None, None, None)


def test_a_slowdown_is_told_in_time_with_its_size_its_start_and_its_function():
    job = PacedJob(GOOD, SLOW)
    finding = job.finding("job-slowed")
    assert 60 < job.times_of("job-slowed")[0] <= 90
    assert (finding.severity, finding.cause, finding.ranks) == ("warning", "more-work", ())
    assert finding.since_s == pytest.approx(WALL_S + 60, abs=3)
    assert job.pace.recently.pace_pct == pytest.approx(80, abs=3)
    assert "about 25 ms more of each step in scan_history (job.c:20)" in finding.summary


def test_the_rank_that_changed_is_named_and_not_the_one_that_waits_for_it():
    stacks = doing(solve=0.78, allreduce=0.22), doing(solve=0.8, augment=0.2)
    finding = PacedJob(GOOD, SLOW._replace(stacks=stacks)).finding("job-slowed")
    assert (finding.ranks, finding.where.function) == ((1,), "augment")


def test_a_neighbour_on_the_cores_is_named():
    finding = PacedJob(GOOD, Stretch(30, 0.2, queued=(0, 0.5))).finding("job-slowed")
    assert (finding.cause, finding.ranks) == ("cpu-contention", (1,)) and "behind ffmpeg" in finding.summary


def test_a_slowdown_holds_for_as_long_as_it_lasts_and_no_longer():
    times_s = PacedJob(GOOD, SLOW._replace(seconds=400), GOOD).times_of("job-slowed")
    assert times_s == list(range(times_s[0], times_s[-1] + 1)) and 455 < times_s[-1] < 470


def test_a_job_that_slows_a_little_at_a_time_is_caught():
    assert PacedJob(*(Stretch(20, 0.1 * 1.02**n) for n in range(25))).finding("job-slowed")


@pytest.mark.parametrize(
    "other",
    [
        Stretch(90, 0.3, {"Allreduce": 1, "Gather": 1}),
        Stretch(90, 0.2, SOLVER | {"Alltoall": 4, "Reduce": 1}),
        Stretch(90, 0.2, SOLVER | {"Isend": 30, "Irecv": 30, "Waitall": 15}),
        Stretch(90, calls={}),
        Stretch(10, 0.3),
    ],
    ids=["evaluation", "a second solver", "more iterations", "a long checkpoint", "a short hitch"],
)
def test_another_phase_is_no_slowdown_and_the_usual_speed_outlives_it(other):
    job = PacedJob(GOOD, other, GOOD, SLOW)
    assert job.times_of("job-slowed")[0] > 120 + other.seconds


@pytest.mark.parametrize("seed", range(5))
def test_a_job_whose_speed_always_wavers_has_not_slowed(seed):
    chance = random.Random(seed)
    # Its step strays by up to 30 %, but each 15 s hold fast and slow stretches alike.
    rounds = (chance.sample([0.07, 0.085, 0.1, 0.115, 0.13], 5) for _ in range(16))
    stretches = (Stretch(3, step_s) for steps_s in rounds for step_s in steps_s)
    assert PacedJob(*stretches, seed=seed).times_of("job-slowed") == []


def test_a_server_whose_demand_falls_has_not_slowed():
    busy = Stretch(60, stacks=(doing(answer=0.8, receive_request=0.2),) * 2)
    quiet = Stretch(60, 0.2, stacks=(doing(answer=0.4, receive_request=0.6),) * 2)
    assert PacedJob(busy, quiet, libraries=()).times_of("job-slowed") == []


def test_a_healthy_job_is_profiled_ever_more_rarely():
    times_s = [at_s for at_s, _ in PacedJob(Stretch(2800)).requests]
    assert times_s[0] <= 6 and len(times_s) <= 9 and times_s[-1] - times_s[-2] >= 1000


def played(scenario, seconds, change=lambda message, at_s: message):
    session = Session()
    heard = (
        each._replace(message=change(each.message, each.viewer_s - 1000))
        for each in arrivals(scenario, seconds)
    )
    for _ in session.play(heard):
        session.judge()
    return session


def unprobed(message, at_s):
    return structs.replace(message, ranks=None, kernels=None) if isinstance(message, Sample) else message


def slowed(session):
    return next(finding for finding in session.findings if finding.id == "job-slowed")


@pytest.mark.parametrize("take", [played, simulate], ids=["tick by tick", "all at once"])
def test_the_demo_explains_its_slowdown(take):
    finding = slowed(take("slowdown", 42))
    assert "20% slower" in finding.summary and finding.where.function == "augment"


@pytest.mark.parametrize("slows_after_s", [16.5, 17.5, 18.5, 19.5])
def test_a_profile_that_holds_the_start_of_a_slowdown_is_not_of_the_good_times(slows_after_s):
    scenario = structs.replace(SCENARIOS["slowdown"], slows_after_s=slows_after_s)
    assert slowed(played(scenario, 42)).where.function == "augment"


@pytest.mark.parametrize("links", [18, 12], ids=["with GPM", "without"])
def test_without_probes_the_pace_comes_from_the_gpus(links):
    session = played(structs.replace(SCENARIOS["slowdown"], links=links, slows_after_s=60), 100, unprobed)
    (pace,) = session.snapshot.paces.values()
    assert (pace.recently.step_s, pace.recently.pace_source) == (None, "gpu")
    assert 100 * pace.slowdown.pace == pytest.approx(80, abs=3)
    assert slowed(session).where.function == "augment"


def with_gauges(layout_of, from_s=0, **values):
    """Sets gauges of every GPU from some time on."""

    def change(message, at_s):
        if isinstance(message, Layout) and message.gpus:
            layout_of.append(message.gpus)
        if not isinstance(message, Sample) or at_s < from_s:
            return message
        names = layout_of[-1].gauges * len(layout_of[-1].gpus)
        gauges = tuple(values.get(name, old) for name, old in zip(names, message.gpus.gauges, strict=True))
        return structs.replace(message, gpus=structs.replace(message.gpus, gauges=gauges))

    return change


def test_a_clock_that_fell_is_named_before_any_function():
    finding = slowed(played("slowdown", 44, with_gauges([], 20, sm_clock_mhz=1500)))
    assert finding.cause == "slow-gpu" and "1,500 MHz, down from 1,980" in finding.summary


def test_a_neighbour_on_the_gpu_is_named():
    layouts = []

    def change(message, at_s):
        if isinstance(message, Layout) and message.gpus:
            layouts.append(message.gpus)
        if isinstance(message, Layout) and at_s == 30:
            first, *others = layouts[0].gpus
            first = structs.replace(first, users=(*first.users, GpuUser(777)))
            return structs.replace(message, gpus=structs.replace(layouts[0], gpus=(first, *others)))
        if isinstance(message, Sample) and at_s >= 30:
            gpus = structs.replace(message.gpus, user_memory_bytes=None, user_busy_pct=None)
            return structs.replace(message, gpus=gpus)
        return message

    assert "(pid 777) now runs on its GPUs" in slowed(played("slowdown", 44, change)).summary


@pytest.mark.parametrize(("fp64_pct", "expected"), [(0, pytest.approx(8 * 535, rel=0.01)), (3, None)])
def test_tflops_follow_nvidias_peak_unless_the_tensor_cores_may_be_in_fp64(fp64_pct, expected):
    # NVIDIA gives an H100 SXM 989 TFLOP/s in bf16 at 1,830 MHz, so half of its cycles at 1,980 make 535.
    session = played("healthy", 12, with_gauges([], tensor_pct=50, fp32_pct=0, fp64_pct=fp64_pct))
    assert [pace.recently.tflops_per_s for pace in session.snapshot.paces.values()] == [expected]


def test_memory_that_grows_on_a_gpu_is_told_with_the_time_left():
    layouts = []

    def leaking(message, at_s):
        return with_gauges(layouts, memory_used_bytes=(20 + at_s / 2) * 2**30)(message, at_s)

    session = played("healthy", 40, leaking)
    (pace,) = session.snapshot.paces.values()
    left_gib = layouts[0].gpus[0].memory_bytes / 2**30 - 40
    assert pace.recently.memory_full_in_s == pytest.approx(2 * left_gib, abs=3)
    assert [f.severity for f in session.findings if "30.0 GiB more" in f.summary and "GPU" in f.summary] == [
        "warning"
    ]


def test_without_probes_and_gauges_the_pace_comes_from_the_links():
    def links_only(message, at_s):
        if isinstance(message, Sample):
            moved = (int(1e10 * scenario.worked_s(at_s)),) * len(message.gpus.link_bytes)
            gpus = structs.replace(message.gpus, link_bytes=moved)
            message = structs.replace(message, gpus=gpus)
        return unprobed(no_gauges(message, at_s), at_s)

    idle = ("tensor_pct", "fp32_pct", "fp64_pct", "memory_bandwidth_pct", "memory_busy_pct")
    no_gauges = with_gauges([], **dict.fromkeys(idle, 0))
    scenario = structs.replace(SCENARIOS["slowdown"], slows_after_s=60)
    session = played(scenario, 100, links_only)
    (pace,) = session.snapshot.paces.values()
    assert (pace.recently.step_s, pace.recently.pace_source) == (None, "links")
    assert 100 * pace.slowdown.pace == pytest.approx(80, abs=3)
    assert "the bytes on its links" in slowed(session).evidence


@pytest.mark.parametrize("name", ["healthy", "straggler", "nccl"])
def test_the_kernels_of_a_simulated_job_show_the_step_of_its_calls(name):
    (pace,) = played(name, 20).snapshot.paces.values()
    assert pace.recently.pace_source == "kernels"
    assert pace.recently.step_s == pytest.approx(1 / SCENARIOS[name].steps_per_s, rel=0.03)
