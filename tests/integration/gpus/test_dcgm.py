"""SM activity from dcgmi, which a script stands in for."""

import sys

import psutil
import pytest

from nvtop_py.collectors.gpu.dcgm import parse_row
from nvtop_py.gpus.rows import gpu_rows
from tests.support.requirements import capture
from tests.support.standin_driver import StandIn
from tests.support.standin_watch import StandInWatch

# DCGM numbers the two GPUs 5 and 4, as it does outside a cgroup that shows only those.
DCGMI = """#!{python}
import os, sys, time
open(__file__ + ".pid", "w").write(str(os.getpid()))
if {refuses!r} == "everything":
    sys.exit("Error: unable to establish a connection to the specified host: localhost")
if sys.argv[1] == "discovery":
    for number, uuid in (0, "GPU-another"), (4, {uuids[1]!r}), (5, {uuids[0]!r}):
        print(f"+---+---+\\n| {{number}}  | Name: A100 |\\n|    | PCI Bus ID: 0 |")
        print(f"|    | Device UUID: {{uuid}}  |")
    sys.exit()
fields = sys.argv[3].split(",")
assert sys.argv[5] == "4,5"
if {refuses!r} in fields:
    sys.exit("Error setting watches. Result: Feature not supported")
print("#Entity   SMACT   SMOCC\\nID\\nGPU 5" + "  N/A" * len(fields), flush=True)
while True:
    print("GPU 5", *["0.250", "0.125", "0.500", "0.400", "9223372036854775794", "0.010"][: len(fields)])
    print("GPU-I 4", *["0.900"] * len(fields))
    print("GPU 4", *["0.000"] * len(fields), flush=True)
    time.sleep(0.05)
"""


def environment_with_dcgmi(tmp_path, name="a100-pcie-no-bridge", refuses=None):
    driver = StandIn(tmp_path, name)
    uuids = [gpu.uuid for gpu in driver.machine.gpus]
    (tmp_path / "dcgmi").write_text(DCGMI.format(python=sys.executable, uuids=uuids, refuses=refuses))
    (tmp_path / "dcgmi").chmod(0o755)
    return driver.environment | {"PATH": f"{tmp_path}:{driver.environment['PATH']}"}


@pytest.mark.parametrize(("refuses", "tensor_pct"), [(None, 50), ("1006", None)])
def test_dcgm_figures_reach_the_gpu_with_their_uuid_and_dcgmi_ends_with_us(tmp_path, refuses, tensor_pct):
    with StandInWatch(environment_with_dcgmi(tmp_path, refuses=refuses), "--dcgm") as watch:
        watch.until(lambda: watch.node.gpus.latest("sm_active_pct")[1] == 0)
        dcgmi = psutil.Process(int((tmp_path / "dcgmi.pid").read_text()))
    row = gpu_rows(watch.node)[0]
    assert (row.sm_active_source, row.sm_active_pct, row.sm_occupancy_pct) == ("dcgm", 25, 12.5)
    assert (row.tensor_pct, row.fp64_pct) == (tensor_pct, None)
    dcgmi.wait(30)


@pytest.mark.parametrize(("name", "flags"), [("a100-pcie-no-bridge", []), ("h100-pcie-bridged", ["--dcgm"])])
def test_dcgmi_is_not_started_unasked_nor_where_gpm_serves(tmp_path, name, flags):
    with StandInWatch(environment_with_dcgmi(tmp_path, name), *flags) as watch:
        watch.tick().tick(0.5)
    assert not (tmp_path / "dcgmi.pid").exists()


@pytest.mark.parametrize(
    ("refuses", "words"), [("everything", "unable to establish"), ("1002", "not supported"), (None, "PATH")]
)
def test_a_dcgmi_that_fails_or_is_missing_is_the_reason_for_the_dash(tmp_path, refuses, words):
    environment = environment_with_dcgmi(tmp_path, refuses=refuses) | ({} if refuses else {"PATH": "/absent"})
    with StandInWatch(environment, "--dcgm") as watch:
        watch.until(lambda: words in watch.gpus[0].missing["sm_active_pct"])
    assert gpu_rows(watch.node)[0].sm_active_source is None


def test_of_real_dmon_output_only_the_whole_gpus_row_is_taken():
    rows = filter(None, map(parse_row, capture("dcgmi_dmon_1002_mig.txt").read_text().splitlines()))
    assert list(rows) == [(0, [42.9, 42.9, 36.4, 1.1, 40.0])]
