import asyncio
import contextlib
import socket
import stat
import subprocess
from itertools import pairwise

import pytest

from nvtop_py.core import intervals
from nvtop_py.model.messages import Event, Sample
from nvtop_py.model.requests import SampleNow, encode_request
from nvtop_py.transport import relay
from nvtop_py.transport.address import parse_address
from tests.support.commands import NVTOP_PY, status_json
from tests.support.processes import collectors_below, eventually, gone
from tests.support.serving import make_secrets, serving
from tests.support.stream_watch import StreamWatch


def dial(address):
    return socket.create_connection(parse_address(address), timeout=60)


def read_to_the_end(client):
    data = b""
    with contextlib.suppress(ConnectionError):
        while chunk := client.recv(65536):
            data += chunk
    return data


def sample_times(watching):
    return {arrival.message.mono_s for arrival in watching.arrivals if isinstance(arrival.message, Sample)}


def test_one_collector_samples_for_every_viewer_and_a_latecomer_gets_the_layout():
    with serving("--listen", "0") as (server, address), StreamWatch("--connect", address) as first:
        first.until_samples()
        with StreamWatch("--connect", address) as second:
            second.until_samples(more=4)
            first.until(lambda: sample_times(second) <= sample_times(first))
            assert len(collectors_below(server.pid)) == 1
            assert [(name, len(node.links.keys)) for name, node in second.nodes.items()] == [("sim-01", 144)]
            assert second.stream.finish(60)[-1].message.kind == "ended"
        first.until_samples()


def test_a_server_takes_no_request_from_a_client():
    with (
        serving("--listen", "0", "--interval=3600") as (_, address),
        StreamWatch("--connect", address) as viewer,
    ):
        viewer.until(lambda: sample_times(viewer))
        assert not viewer.stream.request(*viewer.nodes, SampleNow())
        with dial(address) as client:
            for _ in range(8):
                client.sendall(encode_request(SampleNow()))
                viewer.take(viewer.stream.poll(0.2))
        assert len(sample_times(viewer)) <= 2  # the two that every collector starts with


def test_a_viewer_of_very_many_servers_gets_fewer_samples_and_the_others_get_all(monkeypatch):
    with (
        serving("--listen", "0", "--interval=0.25") as (_, address),
        StreamWatch("--connect", address) as usual,
    ):
        usual.until_samples()
        monkeypatch.setattr(intervals, "SAMPLES_PER_S", 0.5)
        with StreamWatch("--connect", address, "--interval=1") as large:
            large.until(lambda: len(sample_times(large)) > 6)
            assert large.nodes["sim-01"].interval_s == 1
            assert large.stream.finish(60)[-1].message.kind == "ended"
        kept_s = sorted(sample_times(large))
        usual.until(lambda: kept_s[-1] in sample_times(usual))
    places = [sorted(sample_times(usual)).index(at_s) for at_s in kept_s[-5:]]
    assert max(after - before for before, after in pairwise(places)) == 4


def test_a_unix_socket_is_private_and_goes_with_its_server_and_collector(tmp_path):
    with serving("--listen", tmp_path / "s") as (server, address):
        assert stat.S_IMODE((tmp_path / "s").stat().st_mode) == 0o600
        (node,) = status_json("--connect", address)["nodes"]
        assert (node["state"], len(node["gpus"])) == ("live", 8)
        (collector,) = collectors_below(server.pid)
        with StreamWatch("--connect", address):
            server.terminate()
            assert (server.wait(), server.stderr.read()) == (0, "")
    assert not (tmp_path / "s").exists()
    assert eventually(lambda: gone(collector))


def test_a_viewer_comes_back_when_a_killed_server_is_started_again(tmp_path):
    with (
        serving("--listen", tmp_path / "s") as (server, address),
        StreamWatch("--connect", address) as watching,
    ):
        watching.until_samples()
        (name,) = watching.nodes
        server.kill()
        assert "closed the connection" in watching.problem_of(name)
        with serving("--listen", tmp_path / "s"):
            watching.until_samples()
            assert watching.nodes[name].state == "live"


def test_viewers_are_told_of_a_dead_collector_and_the_server_starts_another():
    with serving("--listen", "0") as (server, address), StreamWatch("--connect", address) as watching:
        watching.until_samples()
        collectors_below(server.pid)[0].kill()
        assert "killed" in watching.problem_of(*watching.nodes)
        watching.until_samples()


def test_an_address_that_is_taken_is_left_to_its_owner(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with serving("--listen", tmp_path / "s") as (_, address):
        for taken in (address, tmp_path / "notes"):
            done = subprocess.run([*NVTOP_PY, "serve", "--listen", taken], capture_output=True, text=True)
            assert (done.returncode, done.stderr.count("\n")) == (1, 1)
            assert "cannot listen on" in done.stderr
        assert (tmp_path / "s").is_socket()
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_guarded_server_admits_only_the_right_token_over_trusted_tls(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    make_secrets(tmp_path / "other")
    token, trust = f"--token-file={tmp_path}/token", f"--tls-ca={tmp_path}/cert"
    with serving("--listen", "0", *make_secrets(tmp_path)) as (_, address):
        with StreamWatch("--connect", address, token, trust) as watching:
            watching.until_samples()
        monkeypatch.setenv("NVTOP_PY_TOKEN", "not-the-token-of-this-server")
        for flags, cause in [
            ([trust], "token is missing or wrong"),
            ([token], "add --tls-ca"),
            ([token, f"--tls-ca={tmp_path}/other/cert"], "not trusted"),
        ]:
            with StreamWatch("--connect", address, *flags) as watching:
                assert cause in watching.problem_of(address)
                assert watching.nodes[address].hello is None


@pytest.mark.parametrize("tls", [False, True])
def test_silent_and_oversized_clients_are_dropped_while_a_viewer_goes_on(tmp_path, tls):
    secrets = make_secrets(tmp_path)
    trust = [f"--tls-ca={tmp_path}/cert"] if tls else []
    with (
        serving("--listen", "0", *(secrets if tls else secrets[:2])) as (_, address),
        dial(address) as silent,
        dial(address) as oversized,
        StreamWatch("--connect", address, f"--token-file={tmp_path}/token", *trust) as watching,
    ):
        with contextlib.suppress(ConnectionError):
            oversized.sendall(b"x" * 2**20)
        watching.until_samples()
        assert b"hello" not in read_to_the_end(oversized) + read_to_the_end(silent)
        watching.until_samples()
        assert not watching.events(*watching.nodes, "lost")


def test_more_clients_than_descriptors_cost_one_line_and_neither_the_viewers_nor_the_scrapes():
    limited = ["sh", "-c", 'ulimit -n 140 && exec "$@"', "sh"]
    with serving("--listen", "0", "--prometheus", "0", inside=limited) as (server, address, metrics):
        with StreamWatch("--connect", address) as watching, contextlib.ExitStack() as crowd:
            watching.until_samples()
            clients = [crowd.enter_context(dial(address)) for _ in range(160)]
            assert read_to_the_end(clients[-1]) == b""
            with dial(metrics) as scraper:
                scraper.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
                assert read_to_the_end(scraper).startswith(b"HTTP/1.1 200")
            watching.until_samples()
            assert not watching.events(address, "lost")
        with StreamWatch("--connect", address) as watching:
            watching.until_samples()
        server.terminate()
        (line,) = server.stderr
    assert "too many clients for 140 open files" in line


def test_a_client_that_keeps_talking_is_dropped_by_an_open_server_too():
    with serving("--listen", "0") as (_, address), dial(address) as client, pytest.raises(ConnectionError):
        for _ in range(4096):
            client.sendall(b"x" * 2**16)


@pytest.mark.parametrize(("limit", "value"), [("MAX_BACKLOG_BYTES", 2**20), ("MAX_BEHIND_S", 0)])
def test_a_client_that_does_not_read_is_dropped_and_the_other_misses_nothing(
    tmp_path, monkeypatch, limit, value
):
    monkeypatch.setattr(relay, limit, value)

    async def story():
        hub, joined = relay.Relay(None), asyncio.Semaphore(0)

        async def attend(reader, writer):
            joined.release()
            await hub.serve_viewer(reader, writer)

        async with await asyncio.start_unix_server(attend, tmp_path / "s"):
            with socket.socket(socket.AF_UNIX) as slow:
                slow.settimeout(60)
                slow.connect(str(tmp_path / "s"))
                reader, writer = await asyncio.open_unix_connection(tmp_path / "s")
                await joined.acquire()
                await joined.acquire()
                for number in range(100):
                    hub.send([Event("fault", number, "x" * 50_000)])
                    assert b'"wall_s":%d' % number in await reader.readline()
                writer.close()
                unread = read_to_the_end(slow)
                hub.close()
                return unread

    assert len(asyncio.run(story())) < 2**20
