"""`bench gpu` through ctypes and pynvml, on stand-ins for libcuda, NVML and nvidia-smi."""

import json
import subprocess

import pytest

from tests.support.commands import NVTOP_PY
from tests.support.standin_copies import build_libcuda, copying_environment
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import GRAPHICS, User, machine

MIB = 2**20


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_libcuda(tmp_path_factory.mktemp("libcuda"))


@pytest.fixture
def bench(tmp_path, library):
    def run(node, *flags, **cuda):
        environment = copying_environment(StandIn(tmp_path, node), library, **cuda)
        command = [*NVTOP_PY, "bench", "gpu", "--size", "24M", "--time", "0.001", *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        done.report = json.loads(done.stdout) if "--json" in flags and done.stdout else None
        return done

    return run


def between_gpus(report):
    copies = {(copy["source"], copy["target"]): copy for copy in report["copies"]}
    return {ends: copy for ends, copy in copies.items() if None not in ends}


def test_each_pair_is_counted_on_the_links_that_join_it(bench):
    done = bench("a100x4", "--gpus", "0,1,3", "--json")
    copies = between_gpus(done.report)
    assert done.returncode == 0 and len(copies) == 6 and len(done.report["copies"]) == 12
    assert {copy["verdict"] for copy in copies.values()} == {"counted"}
    # GPU 0 reaches GPU 3 by its links 8 to 11, and GPU 3 reaches it by 0 to 3.
    share_bytes, links = copies[0, 3]["copied_bytes"] // 4, copies[0, 3]["links"]
    assert {(link["gpu"], link["link"]): link["tx_bytes"] for link in links if link["tx_bytes"]} == {
        (0, number): share_bytes for number in (8, 9, 10, 11)
    }
    assert {(link["gpu"], link["link"]): link["rx_bytes"] for link in links if link["rx_bytes"]} == {
        (3, number): share_bytes for number in (0, 1, 2, 3)
    }


def test_our_counts_stand_beside_those_of_nvidia_smi(bench):
    done = bench("dgx-a100", "--gpus", "2,5")
    # Two copies each way, the first untimed, over twelve links.
    assert ["5", "11", "4,096", "4,096", "4,096", "4,096"] in map(str.split, done.stdout.splitlines())
    assert "The counters work" in done.stdout and "nvidia-smi agrees on all 24 links" in done.stdout


def test_bandwidth_is_no_more_than_the_copies_achieved(bench):
    report = bench("h100x1", "--json", bytes_per_s=100e6).report
    assert [40e6 < copy["bytes_per_s"] < 100e6 for copy in report["copies"]] == [True, True]
    assert "says nothing about NVLink" in report["notes"][-1]


@pytest.mark.parametrize(
    ("node", "cuda", "verdict", "status", "said"),
    [
        ("a100x4", {"counted_share": 0}, "not counted", 1, "nvidia-smi differs on 8 of"),
        ("a100x4", {"counted_share": 0.5}, "miscounted", 1, "not the bytes copied"),
        ("a100x4", {"peer_access": False}, "not counted", 1, "no peer access"),
        ("a100x4", {"corrupts": True}, "corrupt", 1, "wrong data"),
        ("rtx3090-pair", {"counted_share": 1}, "counted", 0, "counters work"),
        ("dgx1-v100", {}, "no counter", 0, "no counters"),
        ("a100-pcie-no-bridge", {}, "no link", 0, "No NVLink joins"),
    ],
)
def test_the_verdict_tells_broken_counters_from_absent_ones(bench, node, cuda, verdict, status, said):
    done = bench(node, "--gpus", "0,1", "--json", "--size", "96M", **cuda)
    assert {copy["verdict"] for copy in between_gpus(done.report).values()} == {verdict}
    assert done.returncode == status and said in " ".join(done.report["conclusions"])


def test_a_gpu_in_use_is_refused_unless_forced(bench):
    node = machine("a6000-pair-plus-one")
    node.gpus[1].work(4242)
    refused = bench(node)
    assert refused.returncode == 1 and not refused.stdout
    assert "GPU 1 is in use (pid 4242)" in refused.stderr and "--gpus 0,2" in refused.stderr
    assert "Others were using GPU 1" in bench(node, "--force", "--gpus", "1").stdout


def test_a_busy_gpu_is_refused_though_its_users_are_hidden(bench):
    node = machine("h100x1")
    node.gpus[0].busy_pct = 80
    assert "in use (80% busy)" in bench(node).stderr


def test_a_display_server_is_no_reason_to_refuse(bench):
    node = machine("h100x1")
    node.gpus[0].users = [User(900, kind=GRAPHICS)]
    assert bench(node).returncode == 0


def test_a_gpu_that_cuda_does_not_see_is_left_out(bench):
    report = bench("rtx3090-pair", "--json", hidden=(0,)).report
    assert list(report["gpus"]) == ["1"] and "CUDA_VISIBLE_DEVICES" in report["notes"][0]


@pytest.mark.parametrize(
    ("node", "flags", "cuda", "said"),
    [
        ("no-gpu", (), {}, "no GPU to measure"),
        ("h100x1", ("--gpus", "3"), {}, "matches no GPU"),
        ("h100x1", (), {"init_status": 802}, "Fabric Manager"),
        ("h100x1", ("--size", "1G"), {}, "(out of memory); try a smaller --size"),
        ("h100x1", ("--size", "12"), {}, "from 1M to 1G"),
    ],
)
def test_what_stops_it_is_named_in_one_line(bench, node, flags, cuda, said):
    done = bench(node, *flags, **cuda)
    assert done.returncode and said in done.stderr and done.stderr.count("\n") == 1
