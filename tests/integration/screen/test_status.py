"""`status` and `collect` as commands, on the stand-in driver."""

import json
import subprocess

import pytest

from nvtop_py.model.encoding import decode
from nvtop_py.model.messages import Event, Hello, Layout, Sample
from nvtop_py.reports.status_text import status_sections
from tests.support import commands
from tests.support.commands import NVTOP_PY
from tests.support.link_stories import Story
from tests.support.pastes import imb_table
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import GPU_IS_LOST, VERSION_MISMATCH, machine, planted_rates, with_traffic


def nvtop_py(*arguments, driver=None):
    return subprocess.run(
        [*NVTOP_PY, *arguments],
        env=driver.environment if driver else None,
        input="",
        capture_output=True,
        text=True,
        timeout=60,
    )


def status(driver, *arguments):
    return json.loads(nvtop_py("status", "--json", *arguments, driver=driver).stdout)


@pytest.mark.parametrize("name", ["dgx-a100", "dgx-h100", "h100-pcie-bridged"])
def test_each_links_rate_is_the_planted_one_within_a_per_cent(tmp_path, name):
    planted = with_traffic(machine(name))
    (node,) = status(StandIn(tmp_path, planted), "--window", "2")["nodes"]
    assert (node["state"], node["simulated"], len(node["gpus"])) == ("live", False, len(planted.gpus))
    for gpu in node["gpus"]:
        active = [link for link in gpu["links"] if link["state"] == "active"]
        assert len(active) == (18 if name == "dgx-h100" else 12)
        for link in active:
            rates = link["tx_bytes_per_s"], link["rx_bytes_per_s"]
            assert rates == pytest.approx(planted_rates(gpu["index"], link["id"]), rel=0.01)
            assert link["capacity_bytes_per_s"] == 25e9


def test_a_job_that_avoids_its_links_is_found_from_outside_with_its_cause(tmp_path):
    variables = {"PMIX_NAMESPACE": "hpl-1", "OMPI_COMM_WORLD_SIZE": "2", "UCX_TLS": "sm,cuda_copy"}
    ucx = tmp_path / "libucp.so.0"  # its variables count only where a library of this name is loaded
    subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", ucx], check=True)
    variables["LD_PRELOAD"] = str(ucx)
    ranks = [
        subprocess.Popen(["/bin/sleep", "100"], env={**variables, "PMIX_RANK": n, "OMPI_COMM_WORLD_RANK": n})
        for n in "01"
    ]
    try:
        dgx = machine("dgx-a100")
        for gpu, rank in zip(dgx.gpus[2:], ranks, strict=False):
            gpu.work(rank.pid)
        report = status(StandIn(tmp_path, dgx), "--window", "10")
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    (finding,) = [finding for finding in report["findings"] if finding["id"].startswith("nvlink")]
    assert (finding["id"], finding["severity"], finding["gpus"]) == ("nvlink-unused", "warning", [2, 3])
    assert "UCX_TLS=sm,cuda_copy" in finding["summary"]
    assert "nvlink-unused" not in report["not_judged"]


def test_a_short_look_names_the_rules_that_it_could_not_judge(tmp_path):
    text = " ".join(nvtop_py("status", driver=StandIn(tmp_path, "dgx-a100")).stdout.split())
    assert "12 idle" in text
    soon, _, later = text.partition("Too short a look")[2].partition("use --window 10.")
    assert "nvlink-unused" in soon
    assert "gpu-held-idle: use --window 60." in later


def test_a_longer_look_is_not_advised_when_no_node_answered(tmp_path):
    done = subprocess.run(
        [*NVTOP_PY, "status", "--connect", tmp_path / "none"], capture_output=True, text=True
    )
    assert ("node-unreachable" in done.stdout, "Too short a look" in done.stdout) == (True, False)


def test_rates_that_include_protocol_traffic_are_called_raw(tmp_path):
    assert "NVLink raw tx" in nvtop_py("status", driver=StandIn(tmp_path, "rtx3090-pair")).stdout


def test_a_lost_gpu_and_a_stuck_one_leave_the_others_live(tmp_path):
    dgx = with_traffic(machine("dgx-h100"))
    dgx.gpus[2].status, dgx.gpus[5].hangs = GPU_IS_LOST, True
    report = status(StandIn(tmp_path, dgx))
    gpus = report["nodes"][0]["gpus"]
    assert [gpu["index"] for gpu in gpus if gpu["error"]] == [2, 5]
    assert [gpu["busy_pct"] for gpu in gpus] == [0, 0, None, 0, 0, None, 0, 0]
    assert {link["state"] for link in gpus[7]["links"]} == {"active"}
    assert {gpu for f in report["findings"] if f["id"] == "gpu-lost" for gpu in f["gpus"]} == {2, 5}


def test_a_broken_driver_is_named_and_fails(tmp_path):
    dgx = machine("dgx-a100")
    dgx.init_status = VERSION_MISMATCH
    result = nvtop_py("status", driver=StandIn(tmp_path, dgx))
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert "version" in result.stderr


def test_a_choice_of_gpus_is_followed_and_one_that_matches_none_fails(tmp_path):
    driver = StandIn(tmp_path, "a100x4")
    assert [gpu["index"] for gpu in status(driver, "--gpus", "0,2-3")["nodes"][0]["gpus"]] == [0, 2, 3]
    result = nvtop_py("status", "--gpus", "9", driver=driver)
    assert (result.returncode, "matches no GPU" in result.stderr) == (1, True)


def test_a_full_disk_under_the_output_gets_one_line():
    with open("/dev/full", "w") as full:
        result = subprocess.run([*NVTOP_PY, "status"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr == "nvtop-py: cannot write the output: No space left on device\n"


@pytest.mark.parametrize("setting", [("PYTHONIOENCODING", "ascii"), ("LC_ALL", "C")])
def test_a_terminal_without_unicode_gets_ascii_in_place_of_our_glyphs(tmp_path, monkeypatch, setting):
    monkeypatch.setenv(*setting)
    text = nvtop_py("status", driver=StandIn(tmp_path, "dgx-a100")).stdout
    assert ("8 GPUs" in text, "?" in text) == (True, False)


def test_summaries_and_curves_are_ascii_in_the_c_locale(monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    summary = commands.nvtop_py("run", "--", "true").stderr
    curve = commands.nvtop_py("explain", input=imb_table("PingPong")).stdout
    assert (summary + curve).isascii()
    assert ("-- nvtop-py" in summary, "***" in curve) == (True, True)


def test_a_machine_without_gpus_is_no_failure(tmp_path):
    result = nvtop_py("status", driver=StandIn(tmp_path, "no-gpu"))
    assert (result.returncode, result.stderr) == (0, "")
    assert "0 GPUs" in result.stdout


def test_without_a_terminal_the_monitor_prints_status_and_says_why(tmp_path):
    result = nvtop_py(driver=StandIn(tmp_path, "h100x1"))
    assert result.returncode == 0
    assert "not a terminal" in result.stderr
    assert "H100 80GB HBM3" in result.stdout


def test_collect_writes_a_whole_stream(tmp_path):
    lines = nvtop_py("collect", "--until-eof", driver=StandIn(tmp_path, "a100x4")).stdout.splitlines()
    messages = [decode(line.encode()) for line in lines]
    assert [type(message) for message in messages[:3]] == [Hello, Layout, Sample]
    assert len(messages[1].gpus.gpus) == 4
    assert (type(messages[-1]), messages[-1].kind) == (Event, "ended")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["statsu"], "no command 'statsu'"),
        (["status", "--window", "soon"], "'soon' is not a number of seconds"),
        (["status", "--window", "nan"], "'nan' is not a number of seconds"),
        (["--interval", "0.1"], "from 0.2"),
        (["--gpus", "first"], "'first' is no GPU index"),
        (["demo", "x\x1b[2J"], r"x\x1b[2J"),
    ],
)
def test_a_mistake_on_the_command_line_gets_one_line(arguments, named):
    result = nvtop_py(*arguments)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert named in result.stderr


def test_a_look_that_outlasts_the_history_says_what_its_figures_cover():
    story = Story().watch(100)
    assert "figures of" not in next(status_sections(story.session.snapshot, [], 100))[0]
    assert "figures of the last 4 min" in next(status_sections(story.watch(200).session.snapshot, [], 300))[0]
