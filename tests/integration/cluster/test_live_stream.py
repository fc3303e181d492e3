"""Real collector processes, killed, stopped and replaced in mid-run."""

import os
import select
import signal
import subprocess
import sys

import psutil
import pytest

from nvtop_py.collectors.options import Options
from nvtop_py.core import store
from nvtop_py.model.messages import Hello, Sample
from nvtop_py.transport import live
from tests.support.processes import collectors_below, eventually, gone
from tests.support.stream_watch import StreamWatch

TWO_NODES = ("-H", "a,b", "--via", "env NODE={host}")
VIEWER = """
import signal, sys
from nvtop_py.collectors.options import Options
from nvtop_py.transport.nodes import NodeChoice, open_stream
signal.signal(signal.SIGINT, signal.SIG_IGN)
stream = open_stream(NodeChoice(), Options(interval_s=0.2, simulate="healthy"))
print(sorted({"numpy", "textual", "ssl", "asyncio", "ClusterShell"} & set(sys.modules)), flush=True)
while True:
    for arrival in stream.poll(1):
        print(getattr(arrival.message, "kind", type(arrival.message).__name__), flush=True)
"""


def collector_of(node):
    return next(process for process in collectors_below() if process.environ().get("NODE") == node)


@pytest.fixture
def viewer(tmp_path):
    """A viewer as a foreground job, in a folder that has modules named as Python's and ours."""
    (tmp_path / "work").mkdir()
    for name in ("argparse", "msgspec", "nvtop_py"):
        (tmp_path / "work" / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "viewer.py").write_text(VIEWER)
    command = [sys.executable, tmp_path / "viewer.py"]
    with subprocess.Popen(
        command, cwd=tmp_path / "work", stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        yield process
        process.kill()


def test_the_collector_starts_before_anything_heavy_and_ignores_the_working_folder(viewer):
    assert [viewer.stdout.readline() for _ in range(3)] == ["[]\n", "Hello\n", "Layout\n"]


def test_ctrl_c_for_the_foreground_job_leaves_the_collector_alone(viewer):
    eventually(lambda: viewer.stdout.readline() == "Sample\n")
    os.killpg(viewer.pid, signal.SIGINT)
    assert {viewer.stdout.readline() for _ in range(8)} <= {"Sample\n", "Layout\n"}


def test_the_collector_ends_when_its_viewer_is_killed(viewer):
    eventually(lambda: viewer.stdout.readline() == "Sample\n")
    (collector,) = collectors_below(viewer.pid)
    viewer.kill()
    assert eventually(lambda: gone(collector))


def test_the_one_descriptor_turns_readable_and_closing_leaves_nothing_behind():
    descriptors = psutil.Process().num_fds()
    with StreamWatch(*TWO_NODES) as watching:
        assert select.select([watching.stream.fileno()], [], [], 60)[0]
        watching.until_samples()
        collectors = collectors_below()
        collectors[0].suspend()
    assert len(collectors) == 2
    assert eventually(lambda: all(map(gone, collectors)))
    assert psutil.Process().num_fds() <= descriptors


def test_finishing_brings_a_last_sample_with_tables_long_before_the_next_tick():
    with StreamWatch("--interval=3600") as watching:
        watching.until_samples()
        last, ended = (arrival.message for arrival in watching.stream.finish(60)[-2:])
    assert isinstance(last, Sample)
    assert last.gpus.link_errors is not None
    assert ended.kind == "ended"


def test_a_restart_takes_other_options_without_losing_the_node():
    with StreamWatch() as watching:
        watching.until_samples()
        (name,) = watching.nodes
        watching.stream.restart(Options(0.3, simulate="healthy"))
        watching.until(lambda: watching.nodes[name].interval_s == 0.3)
        watching.until_samples()
        assert not watching.events(name, "lost")
        assert len(collectors_below()) == 1
        assert watching.stream.is_local(name)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "killed"), (signal.SIGTERM, "stopped")])
def test_a_collector_that_dies_turns_stale_and_is_started_again(number, cause):
    with StreamWatch(*TWO_NODES) as watching:
        watching.until_samples()
        collector_of("a").send_signal(number)
        assert cause in watching.problem_of("a")
        assert watching.nodes["a"].state == "stale"
        watching.until_samples("a")
        assert (watching.nodes["a"].state, watching.nodes["a"].problem) == ("live", None)
        assert not watching.events("b", "lost")
        assert not watching.stream.is_local("a")


def test_a_frozen_node_turns_stale_then_unreachable_then_is_replaced_while_the_other_goes_on(monkeypatch):
    with StreamWatch(*TWO_NODES) as watching:
        watching.until_samples()
        frozen = collector_of("a")
        frozen.suspend()
        watching.until(lambda: watching.nodes["a"].state == "stale")
        watching.until_samples("b")
        monkeypatch.setattr(store, "UNREACHABLE_AFTER_S", 3)
        watching.until(lambda: watching.nodes["a"].state == "unreachable")
        (finding,) = (found for found in watching.session.findings if found.id == "node-unreachable")
        assert (finding.host, finding.severity) == ("a", "critical")
        assert "last heard" in finding.evidence
        with monkeypatch.context() as patch:
            patch.setattr(live, "GIVE_UP_AFTER_S", 3)
            assert watching.problem_of("a") == "stopped answering"
        watching.until(lambda: watching.nodes["a"].state == "live" and gone(frozen))


def test_a_node_that_keeps_failing_is_tried_less_and_less_often(monkeypatch):
    monkeypatch.setattr(live, "FIRST_RETRY_S", 0.2)
    with StreamWatch("-H", "a", "--via", "false") as watching:
        watching.until(lambda: len(watching.events("a", "lost")) >= 5)
    times_s = [arrival.viewer_s for arrival in watching.events("a", "lost")]
    assert times_s[4] - times_s[3] >= 0.75 * 0.2 * 8
    assert watching.nodes["a"].state == "unreachable"


@pytest.mark.parametrize(
    ("flood", "cause"),
    [("yes", "no nvtop-py stream"), ("cat /dev/urandom", "no nvtop-py stream"), ("cat /dev/zero", "16 MiB")],
)
def test_a_node_that_floods_garbage_is_cut_off_and_the_other_goes_on(flood, cause):
    via = f"""sh -c 'if [ {{host}} = bad ]; then exec {flood}; fi; exec "$@"' sh"""
    with StreamWatch("-H", "bad,good", "--via", via) as watching:
        assert cause in watching.problem_of("bad")
        watching.until_samples("good")
        assert watching.nodes["bad"].state == "unreachable"


def test_a_container_tool_is_told_to_pass_input_on_and_gets_the_command_as_words(tmp_path):
    (tmp_path / "kubectl").write_text(
        f'#!/bin/sh\necho "$1 $2 $3 $4" > {tmp_path}/asked; shift 4; exec "$@"\n'
    )
    (tmp_path / "kubectl").chmod(0o755)
    with StreamWatch("-H", "pod-0", "--via", f"{tmp_path}/kubectl exec {{host}} --") as watching:
        watching.until_samples()
    assert (tmp_path / "asked").read_text() == "exec -i pod-0 --\n"


def test_a_way_in_that_passes_no_input_on_still_gives_a_lasting_stream():
    with StreamWatch("-H", "a", "--via", """sh -c 'exec "$@" < /dev/null' sh""") as watching:
        watching.until_samples(more=5)
        assert not watching.events("a", "lost")


def test_a_way_in_that_does_not_exist_is_named():
    with StreamWatch("-H", "a", "--via", "no-such-kubectl exec {host} --") as watching:
        assert watching.problem_of("a") == "cannot run no-such-kubectl: No such file or directory"


def test_an_older_install_that_lacks_a_flag_is_told_to_update():
    with StreamWatch(
        "-H", "a", "--via", "env", "--remote-command", f"{sys.executable} -m nvtop_py collect --new"
    ) as w:
        assert w.problem_of("a").endswith("update nvtop-py on that node")
        assert not any(isinstance(arrival.message, Hello) for arrival in w.arrivals)


@pytest.mark.parametrize("array", ["mono_s", "cpu_ms", "times", "network_bytes", "link_errors"])
def test_a_node_whose_samples_stop_fitting_its_layout_is_connected_again(tmp_path, array):
    spoiled = tmp_path / "spoiled"
    (tmp_path / "via").write_text(
        f'[ -e {spoiled} ] && exec "$@"\ntouch {spoiled}\n'
        f"""\"$@" | sed -u '5,$s/"{array}":\\[/&1,/'\n"""
    )
    with StreamWatch("-H", "a", "--via", f"sh {tmp_path}/via") as watching:
        assert "does not fit its layout" in watching.problem_of("a")
        watching.until(lambda: watching.nodes["a"].state == "live", 20)
        watching.until_samples()
        assert len(watching.events("a", "lost")) == 1
