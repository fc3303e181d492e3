"""What JSON says of a GPU's MIG instances and of its fabric."""

from nvtop_py.model.gpus import GpuInfo, GpuLayout, GpuSample, MigInstance
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.reports.status_json import status_json
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival


def test_mig_instances_and_the_fabrics_state_are_in_the_status():
    instance = MigInstance(1, "MIG-1", "1g.10gb", memory_bytes=10 * 2**30)
    gpu = GpuInfo(
        0, "GPU-0", "H100", mig=True, mig_instances=(instance,), fabric="done", fabric_faults=("degraded",)
    )
    sample = GpuSample(mono_s=(1,), gauges=(None,), mig_used_bytes=(2**30,))
    session = Session()
    messages = Layout(gpus=GpuLayout(gpus=(gpu,), gauges=("busy_pct",))), Sample(1, 1, gpus=sample)
    session.ingest(Arrival("node", message, 1) for message in messages)
    (row,) = status_json(session.snapshot, [])["nodes"][0]["gpus"]
    assert (row["mig"], row["fabric"], row["fabric_faults"]) == (True, "done", ["degraded"])
    (part,) = row["mig_instances"]
    assert (part["uuid"], part["memory_bytes"], part["memory_used_bytes"]) == ("MIG-1", 10 * 2**30, 2**30)
