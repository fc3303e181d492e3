import pytest

from nvtop_py.model.stacks import ProcessStacks
from nvtop_py.stacks.rows import ProcessRef, a_few_of_each, group_text, merge
from nvtop_py.stacks.stalls import stall_of
from tests.support.made_up_stacks import ALLREDUCE, sampled


def standing(text, activity, **fields):
    return sampled((text, 1, activity), **{"still_s": 40} | fields)


def job(*processes):
    return {ProcessRef("node", 100 + rank, rank, "job"): process for rank, process in enumerate(processes)}


def verdict(*processes, size=None):
    stall = stall_of(dict(enumerate(processes)), size or len(processes), 30)
    return stall and ("certain" if stall.certain else "suspected", stall.odd)


WAITING = standing(ALLREDUCE, "communication")
IN_A_KERNEL = standing("cuStreamSynchronize < step:88", "gpu")
WRITING = "write < write_checkpoint:40 < main:9"
STUCK = standing(WRITING, "file-io", cpu=0)


@pytest.mark.parametrize("waiting", [WAITING, IN_A_KERNEL])
def test_a_rank_that_differs_and_gets_nothing_done_stalls_the_job(waiting):
    assert verdict(waiting, STUCK, waiting) == ("certain", [1])


@pytest.mark.parametrize(
    "odd",
    [
        standing(WRITING, "file-io", cpu=0, io_bytes=10**6),
        standing("waitpid < compile:7", "blocked", cpu=0, children_cpu=0.9),
        standing("epoll_wait < serve:3", "input", cpu=0),
        standing("futex", "blocked", cpu=0, python=[("get@/lib/python3.11/queue.py < serve:3", 1)]),
        sampled(("a:1", 0.5, "work"), ("b:2", 0.5, "work")),
        standing(WRITING, "file-io", cpu=0, still_s=20),
        IN_A_KERNEL,
        sampled(io_bytes=10**6),
    ],
    ids=[
        "checkpoint",
        "compiler",
        "server",
        "python server",
        "at work",
        "not yet",
        "long kernel",
        "refused, writes",
    ],
)
def test_ranks_may_wait_for_one_that_is_healthy(odd):
    assert verdict(WAITING, WAITING, odd) is None


@pytest.mark.parametrize(
    "odd",
    [standing("fsync < save:4", "file-io", cpu=0), ProcessStacks(1)],
    ids=["flushes", "refused"],
)
def test_less_evidence_is_only_a_suspicion(odd):
    assert verdict(WAITING, WAITING, odd) == ("suspected", [2])


def test_a_rank_that_spins_on_one_line_while_the_others_wait_stalls_the_job():
    assert verdict(WAITING, WAITING, standing("solve:5", "work")) == ("certain", [2])


def test_a_benchmark_that_is_ever_seen_to_copy_is_not_suspected():
    copying = standing(ALLREDUCE, "communication", activities={"communication": 0.99, "transfer": 0.01})
    assert verdict(WAITING, copying) is None


def test_nobody_is_stalled_if_nobody_waits_or_all_wait_for_their_gpus():
    assert verdict(STUCK, STUCK) is None
    assert verdict(IN_A_KERNEL, IN_A_KERNEL) is None


@pytest.mark.parametrize(
    ("calls", "size", "expected"),
    [
        ("Recv Recv", 2, True),
        ("Ssend Send", 2, True),
        ("Barrier Allreduce", 2, True),
        ("Recv Recv", 3, False),
        ("Send Recv", 2, False),
        ("Allreduce Allreduce", 2, False),
    ],
)
def test_calls_that_cannot_match_are_named_only_if_every_rank_was_seen(calls, size, expected):
    ranks = [standing(f"MPI_{call} < main:9", "communication") for call in calls.split()]
    stall = stall_of(dict(enumerate(ranks)), size, 30)
    assert (stall.certain, stall.mismatched, stall.odd) == (True, expected, [])


def test_equal_stacks_are_merged_and_the_odd_one_comes_first():
    assert [group_text(group) for group in merge(job(*[WAITING] * 63, STUCK))] == [
        "rank 63: write < write_checkpoint (app.c:40)",
        "ranks 0-62: Allreduce < step (app.c:88)",
    ]


def test_running_ranks_are_merged_whichever_line_of_a_function_they_are_on():
    ranks = [sampled((f"solve:{line} < main:9", 0.6, "work"), (ALLREDUCE, 0.4, "work")) for line in (5, 6)]
    assert [len(group.members) for group in merge(job(*ranks))] == [2]


def test_a_bounded_choice_keeps_the_one_odd_rank_of_40960():
    chosen = a_few_of_each(((rank, rank == 31337) for rank in range(40960)), 4)
    assert chosen == [31337, 0, 1, 2]
