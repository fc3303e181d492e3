"""The alert rules, as promtool evaluates them on the series that simulated nodes really expose."""

import json
import subprocess

import pytest

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.model.messages import Event
from nvtop_py.transport.stream import Arrival
from tests.support.paths import ROOT
from tests.support.requirements import program
from tests.support.serving import scraped, series
from tests.support.simulation import WALL_S, simulate

ALERTS = ("GpuNodeFault", "GpuNodeDegraded", "JobStalled", "JobInefficient", "NvtopCollectorDown")
JOB = {"job_id": "slurm:4417.0", "user": "demo"}


def alert(summary, **labels):
    return {"exp_labels": labels, "exp_annotations": {"summary": summary}}


def inefficient(name):
    return alert(f"Job slurm:4417.0 of demo has had {name} for 30 minutes", **JOB, id=name, severity="info")


def silent():
    session = simulate("healthy", 1)
    session.ingest((), session.now_s + 10)
    return session


def with_xid():
    session = simulate("healthy", 1)
    xid = Event("xid", WALL_S, gpu=SCENARIOS["healthy"].gpu_uuid(2), code=8)
    session.ingest([Arrival("sim-01", xid, session.now_s)])
    return session


CASES = {
    "healthy": (lambda: simulate("healthy", 12), {}),
    "link down": (
        lambda: simulate("failed-link", 3),
        {
            "GpuNodeFault": [
                alert(
                    "nvlink-down on n1, GPU 1", id="nvlink-down", gpu="1", instance="n1", severity="critical"
                )
            ]
        },
    ),
    "xid": (
        with_xid,
        {
            "GpuNodeDegraded": [
                alert("gpu-errors on n1, GPU 2", id="gpu-errors", gpu="2", instance="n1", severity="warning")
            ]
        },
    ),
    "hang": (
        lambda: simulate("hang", 3),
        {"JobStalled": [alert("Job slurm:4417.0 of demo stands still", **JOB, severity="critical")]},
    ),
    "straggler": (
        lambda: simulate("straggler", 12),
        {"JobInefficient": [inefficient("rank-imbalance")]},
    ),
    "silent": (
        silent,
        {
            "NvtopCollectorDown": [
                alert(
                    "The collector on n1 sends nothing, so no finding can show",
                    instance="n1",
                    severity="warning",
                )
            ]
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_trouble_fires_its_alert_and_no_other(case, tmp_path):
    make_session, expected = CASES[case]
    text = scraped(make_session())
    inputs = []
    for sample in [*series(text, "finding_info"), *series(text, "collector_up")]:
        labels = "".join(f'{name}="{value}",' for name, value in sample.labels.items() if value)
        inputs.append({"series": f'{sample.name}{{{labels}instance="n1"}}', "values": f"{sample.value}+0x40"})
    checks = [
        {"eval_time": "35m", "alertname": name, "exp_alerts": expected.get(name, [])} for name in ALERTS
    ]
    evaluate(tmp_path, inputs, checks)


def evaluate(tmp_path, inputs, checks):
    test = {"interval": "1m", "input_series": inputs, "alert_rule_test": checks}
    rules = str(ROOT / "docs/prometheus-alerts.yml")
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [rules], "tests": [test]}))
    done = subprocess.run(
        [program("promtool"), "test", "rules", tmp_path / "test.yml"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_serve_that_dies_fires_an_alert_and_another_exporter_does_not(tmp_path):
    inputs = [
        {"series": 'up{job="gpus", instance="n1"}', "values": "1+0x10 0+0x30"},
        {"series": 'nvtop_py_collector_up{job="gpus", instance="n1"}', "values": "1+0x10 stale"},
        {"series": 'up{job="other", instance="n1"}', "values": "0+0x40"},
    ]
    summary = "nvtop-py on n1 cannot be scraped, so no finding can show"
    fired = [alert(summary, job="gpus", instance="n1", severity="warning")]
    evaluate(tmp_path, inputs, [{"eval_time": "35m", "alertname": "NvtopDown", "exp_alerts": fired}])
