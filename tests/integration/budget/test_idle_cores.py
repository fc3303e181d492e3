"""A job that uses little of what a real Slurm has given it."""

import shlex
import sys

import pytest

from tests.support.commands import NVTOP_PY, report
from tests.support.namespace_lab import SHARED, Lab
from tests.support.processes import eventually
from tests.support.requirements import require_two_cores

# The rule judges a job once it has seen 10 s of it.
ONE_BUSY_CORE = (sys.executable, "-c", "import time\nwhile time.process_time() < 13: pass")


@pytest.mark.alone
def test_the_cores_that_count_are_those_of_the_allocation(tmp_path):
    require_two_cores()
    allocated = {"wasteful": 8, "fitting": 1}
    with Lab(tmp_path) as lab:
        lab.start_slurm(cpus=8)
        for name, cpus in allocated.items():
            run = (*NVTOP_PY, "run", "--no-ui", "--record", f"{SHARED}/{name}", "--", *ONE_BUSY_CORE)
            job = f"{shlex.join(run)}; touch {SHARED}/{name}.done"
            flags = (f"--cpus-per-task={cpus}", "--mem=500", f"--output={SHARED}/{name}.out")
            lab.run("login", "sbatch", *flags, "--wrap", job, check=True)
        eventually(lambda: all((lab.folder / f"{name}.done").exists() for name in allocated))
    wasteful, fitting = (
        [finding for finding in report(tmp_path / name)["findings"] if finding["id"] == "cores-idle"]
        for name in allocated
    )
    assert [(finding["severity"], finding["lost_pct"]) for finding in wasteful] == [
        ("info", pytest.approx(87.5, abs=3))
    ]
    assert "of its 8 cores" in wasteful[0]["summary"] and fitting == []
