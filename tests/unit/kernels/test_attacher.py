"""The viewer's side of `attach`."""

import pytest

from nvtop_py.core.errors import UserError
from nvtop_py.model.requests import Attach
from nvtop_py.session.attacher import Attacher
from tests.support.simulation import simulate


def request(session, send):
    """Asks to attach to the first rank; gives the attacher and that process."""
    node = session.snapshot.ordered[0]
    process = next(it for it in node.processes.by_pid.values() if it.rank is not None)
    attacher = Attacher(send)
    attacher.request(node, process.pid, session.findings)
    return attacher, process


def test_the_first_request_only_asks_for_a_check_of_that_very_process():
    sent = []
    _, process = request(simulate("healthy", 5), lambda node, request: sent.append(request) or True)
    assert sent == [Attach(1, process.pid, process.start_ticks, force=False, confirmed=False)]


def test_a_rank_of_a_stalled_job_is_refused_before_anything_is_sent():
    with pytest.raises(UserError, match="stalled job"):
        request(simulate("hang", 70), lambda node, request: pytest.fail("sent"))


def test_a_collector_that_takes_no_requests_is_explained():
    with pytest.raises(UserError, match="behind 'serve'"):
        request(simulate("healthy", 5), lambda node, request: False)


def test_a_node_that_falls_silent_ends_the_wait():
    session = simulate("healthy", 5)
    attacher, _ = request(session, lambda node, request: True)
    assert attacher.reply(session.snapshot).state == "working"
    session.ingest([], session.now_s + 60)
    with pytest.raises(UserError, match="lost sim-01 while attaching"):
        attacher.reply(session.snapshot)
