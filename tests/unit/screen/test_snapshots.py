"""Every view at three sizes, on each machine. `--update-screens` rewrites the files."""

import re
from pathlib import Path

import pytest

from tests.support.screens import text_of
from tests.support.views import MACHINES, SIZES, THEMES, coloured, every_view

FOLDER = Path(__file__).with_name("snapshots")


@pytest.fixture
def compare(request):
    def compare(name, text):
        if request.config.getoption("--update-screens"):
            (FOLDER / name).write_text(text, "utf-8")
        assert text.splitlines() == (FOLDER / name).read_text("utf-8").splitlines()

    return compare


def without_blank_rows(text):
    return re.sub(r"(\n│ *│){3,}", lambda blank: f"\n({blank[0].count(chr(10))} empty rows)", text)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("machine", MACHINES)
def test_every_view_looks_as_it_did(machine, size, compare):
    screens = [f"# {view}\n{text_of(lines)}\n" for view, lines in every_view(machine, size).items()]
    compare(f"{machine}_{size[0]}x{size[1]}.txt", without_blank_rows("\n".join(screens)))


@pytest.mark.parametrize("theme", THEMES)
def test_each_theme_colours_every_view_as_it_did(theme, compare):
    """`cat` shows these files."""
    rows = [row for lines in every_view("8_gpus", (80, 24)).values() for row in coloured(lines, theme)]
    compare(f"{theme}.ansi", "\n".join(rows) + "\n")
