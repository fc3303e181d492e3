"""Format 1 is a promise: its page matches the models, and a real recording from an H100 still opens."""

import json
import re

import msgspec
import pytest

from nvtop_py.model import gpus, kernels, processes, ranks
from nvtop_py.model.messages import Message
from tests.support.commands import nvtop_py, report
from tests.support.paths import ROOT
from tests.support.recordings import text_of

PAGE = ROOT / "docs" / "internals" / "format.md"
H100 = ROOT / "nvtop_py" / "demo" / "h100.jsonl.zst"


def words_of(kind):
    """Every field's name, and every word of a fixed list."""
    if isinstance(kind, msgspec.inspect.LiteralType):
        yield from kind.values
    for field in getattr(kind, "fields", ()):
        yield field.name
        yield from words_of(field.type)
    for inner in getattr(kind, "types", ()):
        yield from words_of(inner)
    if hasattr(kind, "item_type"):
        yield from words_of(kind.item_type)


def test_the_page_names_every_field_and_word_of_the_messages():
    words = set(words_of(msgspec.inspect.type_info(Message)))
    assert len(words) > 100
    assert words - set(re.findall("`([^`\n]+)`", PAGE.read_text())) == set()


def test_the_columns_of_the_flat_arrays_are_those_on_the_page():
    """Old recordings have these columns, so new data needs a new field rather than an edit of the page."""
    of_ranks = (
        "TIMES",
        "CALL",
        "COVERED",
        "INSTANCE",
        "PACE",
        "FUNCTION",
        "SIZE",
        "PEER",
        "ENTERED",
        "USAGE",
        "RUNNING_KERNEL",
        "SERIES_TOTAL",
        "SENT",
        "LAUNCH",
    )
    arrays = [
        gpus.LINK_ERRORS,
        processes.USAGE,
        kernels.TRACE_COUNTERS,
        *(getattr(ranks, n) for n in of_ranks),
    ]
    assert [columns for columns in arrays if f"`{', '.join(columns)}`" not in PAGE.read_text()] == []


@pytest.fixture(scope="module")
def lines():
    return [json.loads(line) for line in text_of(H100).splitlines()]


def test_the_h100_recording_gives_the_totals_that_its_raw_lines_hold(lines):
    calls, energies_j, layout = {}, [], {}
    for line in lines:
        if line["type"] == "layout":
            layout |= line
        elif line["type"] == "sample":
            rows = line.get("ranks", {}).get("functions", [])
            for place, function, count in zip(rows[::5], rows[1::5], rows[2::5], strict=True):
                calls[
                    layout["ranks"]["ranks"][place].get("rank", 0), layout["ranks"]["functions"][function]
                ] = count
            if counters := line.get("gpus", {}).get("counters"):
                energies_j.append(counters[layout["gpus"]["counters"].index("energy_j")])
    summary = report(H100)
    (job,), (gpu,) = summary["jobs"], summary["gpus"]
    assert (lines[0]["format"], summary["simulated"], summary["warnings"]) == (1, False, [])
    assert {row["name"]: row["calls"] for row in job["functions"]} == {
        name: calls.get((0, name), 0) + calls.get((1, name), 0) for _, name in calls
    }
    assert ("H100" in gpu["name"], gpu["sm_active_source"]) == (True, "gpm")
    assert gpu["energy_j"] == energies_j[-1] - energies_j[0]
    assert (job["straggler"], summary["kernels"][0]["name"], summary["links"]) == (1, "relax", [])


def test_the_h100_recording_replays_every_sample(lines):
    ticks = [json.loads(line) for line in nvtop_py("replay", H100, "--json").stdout.splitlines()]
    assert len(ticks) == sum(line["type"] == "sample" for line in lines)
    middle = ticks[len(ticks) // 2]
    assert (middle["nodes"][0]["state"], len(middle["jobs"][0]["ranks"])) == ("live", 2)
    assert middle["nodes"][0]["gpus"][0]["kernels"][0]["name"] == "relax"
