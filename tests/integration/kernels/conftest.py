import pytest

from tests.support.cuda_jobs import Job, KernelWatch, build_libraries


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return build_libraries(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def traced():
    """Whether `start` runs its jobs as with `--trace-kernels`. A module or a test overrides this."""
    return False


@pytest.fixture
def start(libraries, traced):
    jobs = []

    def started(*arguments, libraries=libraries, **variables):
        jobs.append(Job(libraries, *arguments, traced=traced, **variables))
        return jobs[-1]

    yield started
    for job in jobs:
        job.process.kill()
        job.process.wait()


@pytest.fixture
def watcher():
    watching = KernelWatch()
    yield watching
    watching.close()
