"""Recordings of real programs, from benchmarks/real_jobs, get their model-labelled answers."""

from pathlib import Path

import pytest

from benchmarks.real_jobs.score import score

RECORDINGS = sorted(Path(__file__).with_name("recordings").glob("*.jsonl.zst"))


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.name.partition(".")[0])
def test_a_real_job_meets_each_target_that_applies_to_it(path):
    results = list(score(path))
    assert results and [(target, told) for target, met, told in results if not met] == []
