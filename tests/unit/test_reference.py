"""The reference's tables of keys, findings and metrics are made from the code."""

import re
from collections import Counter
from unittest.mock import Mock

import pytest

from nvtop_py.reports import prometheus
from nvtop_py.session.rules import RULES
from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.dashboard import PANES
from tests.support.paths import ROOT
from tests.support.screens import viewer_of
from tests.support.simulation import frame_of, simulate

PAGE = ROOT / "docs" / "reference.md"
# A sentence of the page covers these.
CURSOR_KEYS = {"up", "down", "left", "right", "pageup", "pagedown", "home", "end"}


@pytest.fixture
def check_table(request):
    def check(header, rows):
        table = re.compile(rf"({re.escape(header)}\n[-|]+\n)((?:\|.*\n)*)")
        text = "".join(dict.fromkeys(f"| {' | '.join(row)} |\n" for row in rows))
        if request.config.getoption("--update-screens"):
            PAGE.write_text(table.sub(lambda match: match[1] + text, PAGE.read_text()))
        assert table.search(PAGE.read_text())[2] == text, "run this test with --update-screens"

    return check


def key_cells(keys):
    shown = [key for key in keys if key.keys not in CURSOR_KEYS]
    return [(" ".join(f"`{name}`" for name in key.keys.split()), key.help) for key in shown]


def test_the_reference_lists_every_key_with_its_help(check_table):
    frame = frame_of(simulate("straggler", 3))
    in_panes = []
    for kind in PANES:
        pane = kind(Mock(spec=Shell))
        pane.zoomed = True
        pane.update(frame)
        pane.inside(160, 40)
        in_panes += [(pane.name, cells) for cells in key_cells(pane.keys())]
    panes_with = Counter(cells for _, cells in in_panes)
    everywhere = key_cells(viewer_of("healthy", 1, job_output=bytes).dashboard.keys)
    check_table("| Key | Anywhere |", everywhere)
    check_table("| Key | In tables |", [cells for _, cells in in_panes if panes_with[cells] > 2])
    own_keys = [(name, *cells) for name, cells in in_panes if panes_with[cells] <= 2]
    check_table("| Pane | Key | Does |", own_keys)


def test_the_reference_lists_every_rule_with_its_help(check_table):
    check_table("| Id | Means |", [(f"`{rule.id}`", rule.help) for rule in RULES])


def test_the_reference_lists_every_metric_with_its_help(check_table, monkeypatch):
    rows = {}

    def add(_, name, meaning, labels, value):
        """Unlike a scrape, this also sees the metrics whose value is unknown."""
        rows[name] = (f"`{name}{{{','.join(labels)}}}`" if labels else f"`{name}`", meaning)

    monkeypatch.setattr(prometheus._Metrics, "add", add)
    for scenario in ("nccl", "hpl"):  # the second has no measured SM activity
        session = simulate(scenario, 12)
        prometheus.exposition(session.snapshot, session.findings)
    check_table("| Metric | Means |", [rows[name] for name in sorted(rows)])
