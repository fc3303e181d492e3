import pytest

from tests.support.container_host import ContainerHost


@pytest.fixture(scope="package")
def booted_host():
    with ContainerHost() as host:
        yield host


@pytest.fixture
def host(booted_host):
    with booted_host.in_new_folder():
        yield booted_host
