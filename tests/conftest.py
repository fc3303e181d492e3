import gc
import os
import tempfile
import time

import pytest
from hypothesis import HealthCheck, settings

from tests.support.requirements import skip_summary

pytest.register_assert_rewrite("tests.support.launched_jobs")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# The tests start the program hundreds of times, and each start would compile it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# As in the program itself. Every worker imports all the tests, and that makes little garbage.
gc.set_threshold(50_000)
# Screens and reports show local times.
os.environ["TZ"] = "UTC"
time.tzset()
# Each worker takes a whole file at a time, so one of these that started late would end long after the rest.
LONGEST_FILES = (
    "test_launched_jobs.py",
    "test_launched_jobs_in_company.py",
    "test_causes_of_real_jobs.py",
    "test_named_hangs.py",
    "test_skimming.py",
)


def pytest_addoption(parser):
    parser.addoption("--update-screens", action="store_true", help="rewrite the snapshots of the screen")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session")
def private_root(tmp_path_factory):
    """pytest lists all of its folders to number a new one, so thousands of them are kept apart."""
    return tmp_path_factory.mktemp("private")


@pytest.fixture(autouse=True)
def private_folders(private_root, monkeypatch):
    """No test sees the user's settings or probe files, or another test's."""
    monkeypatch.setenv("NVTOP_PY_PROBE_DIR", tempfile.mkdtemp(prefix="probes", dir=private_root))
    monkeypatch.setenv("XDG_CONFIG_HOME", tempfile.mkdtemp(prefix="config", dir=private_root))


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
