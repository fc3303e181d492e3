import pytest

from tests.support.mpi_applications import gromacs, hpcc, intel_benchmarks, lammps
from tests.support.rank_watch import counts, finished_jobs


@pytest.mark.parametrize(
    ("application", "typical_call"),
    [(lammps, "Irecv"), (gromacs, "Alltoall"), (hpcc, "Testany"), (intel_benchmarks, "Reduce_scatter")],
)
def test_a_real_program_gives_the_same_results_under_the_probe(application, typical_call, tmp_path):
    untouched = application(tmp_path, probed=False).results
    assert untouched
    assert application(tmp_path).results == untouched
    (job,) = finished_jobs()
    assert job.states == "ee"
    assert counts(job)[typical_call][0] > 10
