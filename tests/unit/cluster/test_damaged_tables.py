"""Only a new connection brings the layout again, so a table that does not fit it must end the feed."""

from importlib.resources import files

import pytest
from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.model.encoding import encode
from nvtop_py.model.messages import Sample
from nvtop_py.recording.recording import Recording
from nvtop_py.transport.decoder import StreamDecoder
from tests.support.simulation import arrivals, decoded


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_sound_tables_pass(scenario):
    feed, sent = StreamDecoder(), [arrival.message for arrival in arrivals(scenario, 6)]
    assert decoded(feed, b"".join(map(encode, sent))) == sent


def test_what_a_real_h100_sent_passes():
    sent = [arrival.message for arrival in Recording(files("nvtop_py.demo") / "h100.jsonl.zst").read()]
    feed = StreamDecoder()
    assert decoded(feed, b"".join(map(encode, sent))) == sent
    assert sum(isinstance(message, Sample) for message in sent) > 30


def one_more(values):
    return (*(values or ()), 1)


@pytest.mark.parametrize(
    ("part", "table", "spoil"),
    [
        *(("gpus", table, one_more) for table in ("link_raw_bytes", "link_errors", "counters")),
        *(("gpus", table, one_more) for table in ("user_memory_bytes", "user_busy_pct", "mig_used_bytes")),
        ("processes", "usage", one_more),
        ("kernels", "unlisted", one_more),
        *(("ranks", table, one_more) for table in ("functions", "sizes", "peers", "entered", "usage")),
        ("ranks", "functions", lambda _: (8, 0, 1, 1, 1)),  # there are eight ranks,
        ("ranks", "functions", lambda _: (0, 5, 1, 1, 1)),  # five functions
        ("ranks", "entered", lambda _: (0, 1, 1)),  # and one team
        ("ranks", "peers", lambda _: (-1, 0, 1)),
    ],
)
def test_a_table_that_does_not_fit_is_a_fault(part, table, spoil):
    *opening, sample = (arrival.message for arrival in arrivals("healthy", 0))
    own = getattr(sample, part)
    sample = structs.replace(sample, **{part: structs.replace(own, **{table: spoil(getattr(own, table))})})
    feed = StreamDecoder()
    assert decoded(feed, b"".join(map(encode, [*opening, sample]))) == opening
    assert f"does not fit its layout ({part}.{table})" in feed.fault
