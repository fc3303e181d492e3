import os
import time

import pytest
from hypothesis import HealthCheck, settings

from tests.support.requirements import skip_summary

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# The tests start the program hundreds of times, and each start would compile it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Screens and reports show local times.
os.environ["TZ"] = "UTC"
time.tzset()


def pytest_addoption(parser):
    parser.addoption("--update-screens", action="store_true", help="rewrite the snapshots of the screen")


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    """No test sees the user's settings or probe files, or another test's."""
    monkeypatch.setenv("NVTOP_PY_PROBE_DIR", str(tmp_path_factory.mktemp("probes")))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not os.path.exists("/dev/nvidiactl"):
        pytest.skip("needs a real NVIDIA GPU")


def pytest_unconfigure(config):
    """The last line of the output."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and reporter.stats:
        skipped = reporter.stats.get("skipped", [])
        reasons = [report.longrepr[2].removeprefix("Skipped: ") for report in skipped]
        reporter.write_line(skip_summary(reasons))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs every system package, so a test that skips there is a test that is being missed."""
    report = yield
    excused = item.get_closest_marker("gpu") or "captures" in str(report.longrepr)
    if report.skipped and os.environ.get("NVTOP_PY_NO_SKIPS") and not excused:
        report.outcome = "failed"
        report.longrepr = f"skipped, though NVTOP_PY_NO_SKIPS is set: {report.longrepr}"
    return report
