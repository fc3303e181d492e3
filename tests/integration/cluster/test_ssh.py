"""A real sshd on loopback. Every host name is an alias for one of its ports, each with its own habits."""

import os
import socket
import subprocess
import sys

import pytest

from tests.support.commands import NVTOP_PY, nvtop_py, status_json
from tests.support.processes import collectors_below, eventually, free_port, gone
from tests.support.requirements import program
from tests.support.ssh_server import client_settings, make_keys, server_settings, write_command
from tests.support.stream_watch import StreamWatch, samples_after_a_request

HABITS = {
    "node*": "MaxSessions 10",
    "noisy": "Banner {folder}/banner\nForceCommand cat {folder}/banner; printf 'no newline'; "
    'echo warning >&2; eval "$SSH_ORIGINAL_COMMAND"',
    "password": "PubkeyAuthentication no\nPasswordAuthentication yes",
}


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sshd")
    make_keys(folder)
    ports = {alias: free_port() for alias in HABITS}
    (folder / "banner").write_bytes(b'\x1b[1mWelcome\x1b[0m\r\n\xff\n{"motd": 1}\n' * 50)
    (folder / "sshd_config").write_text(
        server_settings(folder)
        + f"SetEnv PATH={os.defpath}\n"
        + "".join(f"ListenAddress 127.0.0.1:{port}\n" for port in ports.values())
        + "".join(f"Match LocalPort {ports[a]}\n{HABITS[a].format(folder=folder)}\n" for a in HABITS)
    )
    (folder / "ssh_config").write_text(
        "".join(f"Host {alias}\n  Port {port}\n" for alias, port in ports.items())
        + f"Host wrong-key\n  IdentityFile {folder}/stranger\n"
        + "Host stranger\n  HostKeyAlias unknown\n"
        + f"Host down\n  Port {free_port()}\n"
        + f"Host *\n  HostName 127.0.0.1\n  Port {ports['node*']}\n  RequestTTY force\n"
        + client_settings(folder)
    )
    write_command(folder / "bin/ssh", [program("ssh"), "-F", folder / "ssh_config"])
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # sshd insists on it, and only its service makes it
    with subprocess.Popen(
        [program("sshd"), "-D", "-E", folder / "log", "-f", folder / "sshd_config"]
    ) as sshd:
        try:
            eventually(lambda: answers(ports["node*"]))
            yield folder, sshd.pid
        finally:
            sshd.terminate()


@pytest.fixture(autouse=True)
def only_our_ssh(server, monkeypatch):
    monkeypatch.setenv("PATH", f"{server[0]}/bin:{os.environ['PATH']}")


def test_a_range_of_hosts_is_watched_though_nvtop_py_is_on_no_path_there():
    with StreamWatch("-H", "node[01-02]") as watching:
        watching.until_samples()
    assert {name: len(node.gpus.layout.gpus) for name, node in watching.nodes.items()} == {
        "node01": 8,
        "node02": 8,
    }


def test_a_request_reaches_its_node():
    with StreamWatch("--interval=3600", "-H", "node[01-02]") as watching:
        assert samples_after_a_request(watching, "node02") == {"node01": 2, "node02": 3}


def test_stacks_are_taken_on_the_node_behind_ssh():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as reader:
        text = nvtop_py("stacks", "-H", "node01", "--no-pause", "--window=0.2", reader.pid).stdout
    assert f"pid {reader.pid} (node01): blocked on a pipe; " in text
    assert f"(pid {os.getpid()}) has the other end" in text


def test_the_search_paths_of_a_module_and_the_probe_folder_reach_the_node(server, monkeypatch):
    settings = {"PYTHONPATH": "/opt/it's here", "LD_LIBRARY_PATH": "/opt/$lib"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    eventually(lambda: not collectors_below(server[1]))
    with StreamWatch("-H", "node01") as watching:
        watching.until_samples()
        theirs = collectors_below(server[1])[0].environ()
    assert all(theirs[name] == os.environ[name] for name in (*settings, "NVTOP_PY_PROBE_DIR"))


def test_banners_and_start_up_noise_do_no_harm():
    with StreamWatch("-H", "noisy") as watching:
        watching.until_samples()
        assert not watching.events("noisy", "lost")


def test_each_node_that_cannot_be_reached_is_named_with_its_own_cause():
    causes = {
        "wrong-key": "key refused",
        "password": "would prompt for a password",
        "stranger": "host key is not known",
        "down": "Connection refused",
    }
    with StreamWatch("-H", ",".join([*causes, "node01"])) as watching:
        for name, cause in causes.items():
            assert cause in watching.problem_of(name)
        watching.until(lambda: len(watching.events("down", "lost")) >= 2)
        watching.until_samples("node01")
        # Repeated failed logins get an account locked.
        assert len(watching.events("wrong-key", "lost")) == len(watching.events("password", "lost")) == 1


def test_a_missing_install_is_named(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/not/shared/python")
    with StreamWatch("-H", "node01") as watching:
        assert "not installed there" in watching.problem_of("node01")


@pytest.mark.parametrize("way", [[], ["--via", "ssh -T {host}"]])
def test_the_remote_command_can_be_a_line_for_the_remote_shell(tmp_path, way):
    command = f"touch '{tmp_path}/module loaded' && {' '.join(NVTOP_PY)}"
    with StreamWatch("-H", "node01", "--remote-command", command, *way) as watching:
        watching.until_samples()
    assert (tmp_path / "module loaded").exists()


def test_remote_collectors_end_when_the_viewer_is_killed(server):
    eventually(lambda: not collectors_below(server[1]))
    with subprocess.Popen([*NVTOP_PY, "status", "--window", "120", "-H", "node[1-2]"]) as viewer:
        try:
            eventually(lambda: len(collectors_below(server[1])) == 2)
            collectors = collectors_below(server[1])
        finally:
            viewer.kill()
    assert eventually(lambda: all(map(gone, collectors)))


def test_status_reads_a_host_file_and_reports_the_node_that_is_down(tmp_path):
    (tmp_path / "hosts").write_text("node01 slots=4\ndown slots=4\n")
    status = status_json("-H", str(tmp_path / "hosts"))
    assert [(node["host"], node["state"]) for node in status["nodes"]] == [
        ("node01", "live"),
        ("down", "unreachable"),
    ]
    (finding,) = (finding for finding in status["findings"] if finding["id"] == "node-unreachable")
    assert finding["summary"].startswith("down is unreachable")
