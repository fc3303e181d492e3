import time

import pytest


@pytest.fixture
def in_utc():
    """The header shows the local time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()
