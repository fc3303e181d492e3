"""Lines on standard error and `--on-finding`, with the recipes of the docs on a real deadlock."""

import contextlib
import http.server
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time

from nvtop_py.core.finding import Finding
from nvtop_py.session.alerts import MAX_QUEUED, MAX_RUNNING, Alerts
from nvtop_py.session.playback.live_player import LivePlayer
from nvtop_py.session.timeline import FindingLog
from nvtop_py.tui.controls import Controls
from nvtop_py.tui.viewer import Viewer
from tests.support.commands import NVTOP_PY, nvtop_py, status_json
from tests.support.mpi_installs import MPICH_5
from tests.support.paths import ROOT
from tests.support.processes import eventually, terminate_tree
from tests.support.requirements import require_programs
from tests.support.screens import Ticks
from tests.support.serving import serving
from tests.support.simulation import arrivals

STAMP = r"nvtop-py: \d{4}-\d\d-\d\d \d\d:\d\d:\d\d"


@contextlib.contextmanager
def webhook():
    """Its address, and what has been posted to it."""
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", posts
        finally:
            server.shutdown()


def test_the_recipes_of_the_docs_post_to_a_webhook_and_end_a_deadlocked_job():
    require_programs("jq", "curl")
    post, end = re.findall(r"--on-finding '(.*?)'", (ROOT / "docs/alerts.md").read_text(), re.DOTALL)
    both = f'line=$(cat); printf %s "$line" | ({post}); printf %s "$line" | ({end})'
    job = MPICH_5.command(2, MPICH_5.compile("stories.c"), "receives")
    with webhook() as (url, posts):
        environment = os.environ | {"WEBHOOK_URL": url, "no_proxy": "127.0.0.1"}
        words = [*NVTOP_PY, "run", "--stall", "2", "--on-finding", both, "--", *job]
        with subprocess.Popen(words, stdin=-1, stdout=-1, stderr=-1, text=True, env=environment) as run:
            try:
                errors = run.communicate(timeout=120)[1]
            except BaseException:
                terminate_tree(run)
                raise
        eventually(lambda: any(post["text"].startswith("end of rank-stalled") for post in posts))
    stalls = [post["text"].split(" for ")[0] for post in posts if "rank-stalled" in post["text"]]
    assert stalls == ["start of rank-stalled: Deadlock", "end of rank-stalled: Deadlock"]
    lines = rf"{STAMP} critical rank-stalled started: Deadlock .*{STAMP} critical rank-stalled ended at"
    assert re.search(rf"{lines}.*── nvtop-py .*SIGTERM after", errors, re.DOTALL), errors


def test_serve_and_record_tell_of_a_fault_and_a_new_viewer_has_what_takes_time_to_find(tmp_path):
    told = tmp_path / "told"
    hook = ("--on-finding", f"cat >> {shlex.quote(str(told))}")
    with serving("--listen", "0", *hook, scenario="straggler") as (server, address):
        assert re.match(rf"{STAMP} warning rank-imbalance started: Rank 5", server.stderr.readline())
        eventually(lambda: told.exists() and told.read_text().endswith("\n"))
        first = {found["id"]: found for found in map(json.loads, told.read_text().splitlines())}
        imbalance = first["rank-imbalance"]
        assert (imbalance["event"], imbalance["user"], imbalance["ranks"]) == ("start", "demo", [5])
        seen = status_json("--connect", address, "--window", "0.4")["findings"]
        assert {f["id"]: f["since_s"] for f in seen} == {name: f["since_s"] for name, f in first.items()}
        errors = nvtop_py("record", tmp_path / "file", "--connect", address, "--duration", 3).stderr
        assert len(re.findall(rf"{STAMP} warning rank-imbalance started", errors)) == 1


def faults(count, summary="Down."):
    log = FindingLog()
    log.add(0, [Finding("nvlink-down", "critical", summary, "", "", f"node{n}") for n in range(count)])
    return log


def test_a_finding_is_data_and_a_failing_command_is_told_once(tmp_path):
    lines, summary = [], f"$(touch {tmp_path}/ran) '\n\" " + "long " * 50_000
    alerts = Alerts(lines.append, f"cat > {tmp_path}/$$.json; echo first >&2; echo no route >&2; exit 3")
    alerts.update(faults(3, summary), None)
    eventually(lambda: alerts.update(faults(3), None) or not alerts._hook._running)
    assert [json.loads(path.read_text())["summary"] for path in tmp_path.iterdir()] == [summary] * 3
    assert lines[3:] == ["the --on-finding command failed with status 3: no route"]
    assert alerts.problem == "The --on-finding command failed with status 3."


def test_commands_that_hang_delay_nothing_and_stay_few(tmp_path):
    lines, began_s = [], time.monotonic()
    alerts = Alerts(lines.append, f"touch {tmp_path}/$$; exec sleep 50")
    try:
        alerts.update(faults(MAX_QUEUED + 50), None)
        eventually(lambda: len(list(tmp_path.iterdir())) == MAX_RUNNING)
        alerts.close()
        assert time.monotonic() - began_s < 40
        assert len(list(tmp_path.iterdir())) == MAX_RUNNING
        assert sum("further ones are passed over" in line for line in lines) == 1
        assert lines[-1].endswith(f"was not run for {MAX_QUEUED + 50 - MAX_RUNNING} findings")
    finally:
        for running in alerts._hook._running:
            os.killpg(running.process.pid, signal.SIGKILL)
            running.process.wait()


def test_a_fault_in_the_rules_does_not_end_a_recording(tmp_path):
    program = "import sys, nvtop_py.session.session as session, nvtop_py.cli.main as cli\n"
    program += "session.RULES = [None]; sys.exit(cli.main(sys.argv[1:]))"
    words = [sys.executable, "-c", program, "record", tmp_path / "file", "--duration", "1"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0 and re.search("the recording goes on.*recorded", done.stderr, re.DOTALL)


def test_the_monitor_tells_of_findings_too():
    lines = []
    player = LivePlayer(Ticks(list(arrivals("failed-link", 0))), alerts=Alerts(lines.append))
    player.poll()
    Viewer(player, Controls()).update()
    assert ["critical nvlink-down started" in line for line in lines] == [True]
