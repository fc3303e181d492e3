"""`explain` as a process that reads its standard input."""

import json

from tests.support.commands import nvtop_py
from tests.support.pastes import link_reading


def test_standard_input_is_read_when_no_file_is_given():
    text = link_reading(lambda *_: 7, (0, 1)) + link_reading(lambda gpu, link: 7 + gpu + link, (0, 1))
    report = json.loads(nvtop_py("explain", "--json", input=text).stdout)
    assert report["links"][3] == {
        "gpu": 1,
        "link": 1,
        "tx_bytes": 2048,
        "rx_bytes": 4096,
        "counter": "payload",
    }


def test_endless_input_is_refused_at_the_limit():
    assert "limit of 64 MiB" in nvtop_py("explain", "/dev/zero", status=1).stderr
