"""The metrics, as Debian's promtool and a real Prometheus server read them."""

import json
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import pytest

from tests.support.processes import eventually, free_port
from tests.support.requirements import program
from tests.support.serving import TOKEN, make_secrets, scraped, series, serving
from tests.support.simulation import simulate
from tests.support.standin_driver import StandIn

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, **headers):
    try:
        with DIRECT.open(urllib.request.Request(url, headers=headers), timeout=60) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()
    except urllib.error.URLError:
        return None, b""


@pytest.mark.parametrize("scenario", ["failed-link", "hpl"])
def test_promtool_finds_nothing_to_object_to(scenario):
    text = scraped(simulate(scenario, 12))
    done = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")
    assert len(series(text, "gpu_busy_ratio")) == len(series(text, "rank_mpi_seconds_total")) == 8


def test_a_scrape_needs_the_token_and_the_right_path(monkeypatch):
    monkeypatch.setenv("NVTOP_PY_TOKEN", TOKEN)
    with serving("--listen", "0", "--prometheus", "0") as (_, _, address):
        assert fetch(f"http://{address}/metrics")[0] == 401
        assert fetch(f"http://{address}/metrics", Authorization="Bearer wrong")[0] == 401
        assert fetch(f"http://{address}/", Authorization=f"Bearer {TOKEN}")[0] == 404
        assert fetch(f"http://{address}/metrics", Authorization=f"Bearer {TOKEN}")[0] == 200


def test_a_real_prometheus_scrapes_over_tls_and_finds_the_planted_link_rate(tmp_path, monkeypatch):
    driver = StandIn(tmp_path, "dgx-a100")
    with driver.changing() as machine:
        machine.gpus[0].work(4242, link_bytes_per_s=5e9)
    for name, value in driver.variables.items():
        monkeypatch.setenv(name, value)
    web = f"127.0.0.1:{free_port()}"

    def query(expression):
        status, body = fetch(f"http://{web}/api/v1/query?query={urllib.parse.quote(expression)}")
        return [float(row["value"][1]) for row in json.loads(body)["data"]["result"]] if status == 200 else []

    flags = ["--listen", "0", "--prometheus", "0", *make_secrets(tmp_path)]
    with serving(*flags, scenario=None) as (_, _, address):
        job = {
            "job_name": "nvtop-py", "scheme": "https", "scrape_interval": "1s",
            "tls_config": {"ca_file": str(tmp_path / "cert")},
            "authorization": {"credentials_file": str(tmp_path / "token")},
            "static_configs": [{"targets": [address]}],
        }  # fmt: skip
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        settings = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
        with subprocess.Popen(
            [program("prometheus"), *settings, f"--web.listen-address={web}"]
        ) as prometheus:
            try:
                # A sample is up to an interval older than its scrape, which a longer range evens out.
                sent = 'nvtop_py_nvlink_transmit_bytes_total{gpu="0",link="3"}'
                eventually(lambda: query(f"{sent} offset 10s"))
                assert query(f"rate({sent}[10s])") == [pytest.approx(5e9, rel=0.05)]
                assert query("count(nvtop_py_nvlink_up == 1)") == [8 * 12]
            finally:
                prometheus.kill()
