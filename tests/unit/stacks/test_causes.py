import pytest

from nvtop_py.model.stacks import ProcessStacks, Stack
from nvtop_py.stacks.causes import Reason, why_gpu_idles, why_late
from tests.support.made_up_stacks import ALLREDUCE, frames, sampled

SMOOTH = "smooth:20 < step:80 < main:9"
NEXT_BATCH = "poll@selectors.py < __next__@torch/utils/data/dataloader.py < train:30"


def peer(**fields):
    return sampled((SMOOTH, 0.7, "work"), (ALLREDUCE, 0.3, "communication"), **fields)


def told(explanation):
    return explanation.cause, explanation.where and (explanation.where.function, explanation.where.line)


@pytest.mark.parametrize(
    ("activity", "cause"),
    [
        ("work", "more-work"),
        ("blocked", "blocked"),
        ("file-io", "file-io"),
        ("garbage-collection", "garbage-collection"),
    ],
)
def test_the_function_with_the_extra_time_is_named_and_not_the_busiest(activity, cause):
    late = sampled(
        (SMOOTH, 0.7, "work"),
        ("memset < refine:212 < step:82 < main:9", 0.2, activity),
        ("refine:210 < step:82 < main:9", 0.1, activity),
    )
    explanation = why_late(late, [peer(), peer()])
    assert told(explanation) == (cause, ("refine", 212))
    assert explanation.where_share == pytest.approx(0.3)


def test_extra_time_that_is_spread_over_several_functions_goes_to_their_caller():
    more = [(f"part{n}:5 < adapt:4{n} < main:9", 0.1, "work") for n in range(3)]
    assert why_late(sampled((SMOOTH, 0.7, "work"), *more), [peer()]).where.function == "adapt"


def test_a_python_line_is_named_though_the_peers_wait_as_long_in_the_same_function():
    late = sampled(("x", 1, "work"), python=[("train:10", 0.7), ("train:11", 0.3)])
    other = peer(python=[("train:10", 0.7), ("train:12", 0.3)])
    assert told(why_late(late, [other])) == ("more-work", ("train", 11))


def test_the_same_work_on_a_shared_core_is_contention_and_blames_no_function():
    assert told(why_late(sampled((SMOOTH, 1, "work"), queued=0.3), [peer()])) == ("cpu-contention", None)


def test_the_queueing_that_comes_with_heavy_writing_is_not_a_second_cause():
    late = sampled((SMOOTH, 0.73, "work"), ("write < save:41 < main:9", 0.27, "file-io"), queued=0.37)
    assert told(why_late(late, [peer(queued=0.07)])) == ("file-io", ("save", 41))


def test_queueing_is_no_cause_where_all_ranks_queue_alike():
    late = sampled((SMOOTH, 0.7, "work"), ("refine:212 < main:9", 0.3, "work"), queued=0.6)
    assert told(why_late(late, [peer(queued=0.6)])) == ("more-work", ("refine", 212))


@pytest.mark.parametrize(
    "late",
    [
        sampled((SMOOTH, 0.74, "work"), (ALLREDUCE, 0.26, "communication")),
        sampled((SMOOTH, 0.7, "work"), ("a:1", 0.15, "work"), ("b:2", 0.15, "blocked")),
        ProcessStacks(1, notes=("refused",)),
    ],
    ids=["little", "two causes", "no stacks"],
)
def test_weak_evidence_gives_no_cause(late):
    assert why_late(late, [peer()]).cause is None


def test_a_rank_without_peers_gets_no_cause():
    assert why_late(sampled((SMOOTH, 1, "work")), [ProcessStacks(1)]) == Reason()


def test_a_gpu_behind_a_data_loader_is_blamed_on_the_workers_function():
    worker = (Stack(frames("decode:12 < __getitem__:20 < fetch@torch/fetch.py"), 0.95),)
    trainer = sampled(
        ("poll", 0.9, "input"), python=[(NEXT_BATCH, 0.9), ("train:33", 0.1)], worker_stacks=worker
    )
    assert told(why_gpu_idles(trainer)) == ("data-loader", ("decode", 12))


def test_a_process_that_waits_for_its_gpu_does_not_starve_it():
    assert why_gpu_idles(sampled(("sync < main:9", 0.8, "gpu"), (SMOOTH, 0.2, "work"))).cause is None


def test_a_worker_that_cannot_be_read_is_not_given_its_parents_line():
    process = sampled(
        ("poll", 1, "input"), python=[("get@utils/data/dataloader.py < train:30", 1)], workers=1
    )
    assert (why_gpu_idles(process).cause, why_gpu_idles(process).where) == ("data-loader", None)
