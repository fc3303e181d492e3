"""The wheel, the scrollbars and the clipboard, in the real app under Textual's Pilot."""

import asyncio
import re

import pytest
from msgspec import structs
from textual import events

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.core.settings import Theme
from nvtop_py.tui.app import MonitorApp
from nvtop_py.widgets.base.board import Board
from nvtop_py.widgets.base.viewport import Viewport
from tests.support.screens import viewer_of

CROWDED = structs.replace(SCENARIOS["straggler"], gpus=2, ranks=64)
OUTPUT = "".join(f"line {number}\n" for number in range(200)).encode()


class User:
    """Sees what Textual would paint, and works the mouse."""

    def __init__(self, pilot):
        self.pilot, self.app, self.press = pilot, pilot.app, pilot.press

    @property
    def rows(self):
        board = self.app.query_one(Board)
        return [strip.text for strip in board.render_lines(board.size.region)]

    @property
    def text(self):
        return "\n".join(self.rows)

    def row_of(self, text):
        return next(y for y, row in enumerate(self.rows) if text in row)

    @property
    def thumb(self):
        return [y for y, row in enumerate(self.rows) if row.endswith("┃")]

    async def mouse(self, kind, x, y, button=0):
        """Pilot has no wheel, and moves the mouse only with no button held."""
        self.app.post_message(kind(None, x, y, 0, 0, button, False, False, False))
        await self.pilot.pause()


def use(scenario, story, size=(100, 40), job_output=None):
    async def run():
        async with MonitorApp(viewer_of(scenario, 14, job_output), Theme()).run_test(size=size) as pilot:
            await pilot.pause()
            await story(User(pilot))

    asyncio.run(run())


def test_the_wheel_scrolls_the_pane_under_the_pointer_and_no_other():
    async def story(user):
        def output():
            return re.findall(r"line (\d+)", user.text)

        def ranks():
            return re.findall(r"(\d+)[◀ ]  █", user.text[user.text.index("4 Ranks") :])

        first_ranks = ranks()
        assert (output()[-1], first_ranks[0]) == ("199", "5")
        await user.mouse(events.MouseScrollUp, 10, user.row_of("line 199"))
        assert (output()[-1], ranks()) == ("196", first_ranks)
        await user.mouse(events.MouseScrollDown, 90, user.row_of("4 Ranks") + 2)
        assert (output()[-1], ranks()[0]) == ("196", first_ranks[3])

    use(CROWDED, story, (100, 50), iter([OUTPUT, *[b""] * 1000]).__next__)


def test_a_scrollbar_shows_where_the_rows_are_and_can_be_dragged_to_either_end():
    async def story(user):
        await user.press("p")
        top, bottom = user.row_of("╭") + 1, user.row_of("╰") - 1
        assert user.thumb[0] == top and user.thumb[-1] < bottom and "41063" not in user.text
        await user.pilot.mouse_down(offset=(99, top), button=1)
        await user.mouse(events.MouseMove, 50, bottom + 2, button=1)
        await user.pilot.mouse_up(offset=(50, bottom + 2))
        assert user.thumb[-1] == bottom and "41063" in user.text and "of 64" in user.text
        await user.pilot.hover(offset=(99, top))
        assert user.thumb[-1] == bottom
        await user.pilot.click(offset=(99, top))
        assert user.thumb[0] == top and "41000" in user.text

    use(CROWDED, story)


def test_a_click_zooms_and_a_pane_that_all_shows_has_no_scrollbar():
    async def story(user):
        await user.pilot.click(offset=(10, user.row_of("3 Kernels") + 1))
        assert "1 NVLink" not in user.text and "3 Kernels" in user.text
        assert user.thumb == []

    use("healthy", story, (100, 60))


def test_y_copies_the_worst_finding_all_of_them_or_the_selected_one_without_line_breaks_of_ours():
    async def story(user):
        first, second, *_ = user.app._viewer.scene.findings
        await user.press("y")
        assert all(text in user.app.clipboard for text in (first.summary, first.advice))
        assert second.summary not in user.app.clipboard
        assert f"Copied the finding {first.id}" in user.text
        await user.press("f", "y")
        assert first.summary in user.app.clipboard and second.summary in user.app.clipboard
        await user.pilot.click(offset=(10, user.row_of(second.id) + 1))
        await user.press("y")
        assert first.summary not in user.app.clipboard and second.advice in user.app.clipboard
        await user.press("left", "y")
        assert first.summary in user.app.clipboard and second.summary not in user.app.clipboard

    use("underfilled", story, (80, 40))


def test_y_copies_stacks():
    async def story(user):
        await user.press("s", "y")
        assert re.search(r"\n +find_loss_scale.*train\.py:97", user.app.clipboard)
        assert "│" not in user.app.clipboard and "recording" not in user.app.clipboard

    use("hang", story)


def test_y_copies_a_command_line_quoted_for_a_shell_and_without_what_a_terminal_would_act_on():
    async def story(user):
        await user.press("p", "y")
        assert user.app.clipboard == r"python 'my job.py' '$(id)' '\x1b[201~' 'a\nb'"
        await user.press("Y")
        assert user.app.clipboard in [row.rstrip() for row in user.rows]

    program = "python", "my job.py", "$(id)", "\x1b[201~", "a\nb"
    use(structs.replace(SCENARIOS["healthy"], program=program), story)


def test_with_nothing_to_copy_the_clipboard_is_left_alone():
    async def story(user):
        await user.press("y")
        assert (user.app.clipboard, user.rows[-1].strip()) == ("", "There is nothing to copy here.")

    use("healthy", story)


@pytest.mark.parametrize(
    ("page", "length", "track"), [(10, 11, 10), (10, 1000, 12), (5, 20, 3), (30, 45, 38)]
)
def test_a_thumb_touches_an_end_of_its_track_only_at_that_end_of_the_list(page, length, track):
    view = Viewport()
    view.resize(page, length)
    for top in range(length - page + 1):
        view.top = top
        thumb = view.thumb(track)
        assert (thumb.start == 0, thumb.stop == track) == (top == 0, top == length - page)
