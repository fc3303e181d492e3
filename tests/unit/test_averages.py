"""Our averages are those of the standard library."""

import statistics

import pytest

from nvtop_py.core import averages


@pytest.mark.parametrize("values", [[3.0], [4.0, 1.0], [9.0, 1.0, 2.0], [8.0, 1.0, 100.0, 2.0]])
def test_they_agree_with_statistics(values):
    assert averages.fmean(iter(values)) == pytest.approx(statistics.fmean(values))
    assert averages.median(iter(values)) == statistics.median(values)
