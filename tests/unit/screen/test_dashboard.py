import random
import re
import weakref

import pytest
from msgspec import structs
from rich.cells import cell_len

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.widgets.base.palette import in_ascii
from nvtop_py.widgets.panes.gpus.pane import GpusPane
from tests.support.screens import press, text_of, viewer_of
from tests.support.simulation import arrivals, drawn, simulate

HOSTILE = ("train.py", "--dirs", "[/data]", "[bold]", "\x1b[2J\x1b]0;title\x07", "名前", "a\nb")
MACHINES = {
    **SCENARIOS,
    "no GPU": structs.replace(SCENARIOS["straggler"], gpus=0),
    "no job": structs.replace(SCENARIOS["healthy"], ranks=0),
    "one GPU": structs.replace(SCENARIOS["healthy"], gpus=1, links=0, ranks=1),
    "sixteen GPUs": structs.replace(SCENARIOS["underfilled"], gpus=16, ranks=16),
    "three nodes": structs.replace(SCENARIOS["hang"], nodes=3),
    "hostile names": structs.replace(SCENARIOS["hpl"], program=("".join(HOSTILE[2:]), *HOSTILE)),
}


@pytest.mark.parametrize("name", MACHINES)
def test_any_keys_and_clicks_at_any_size_give_a_full_screen_of_plain_text(name):
    chance = random.Random(name)
    viewer = viewer_of(MACHINES[name], 12, lambda: "".join(HOSTILE).encode() + b"\xff\r\n")
    for _ in range(400):
        width, height = chance.choice([(80, 24), (200, 60), (chance.randint(0, 130), chance.randint(0, 45))])
        lines = viewer.lines(width, height)
        rows = ["".join(text for text, _ in line) for line in lines]
        assert [cell_len(row) for row in rows] == [width] * height
        assert all(row.isprintable() for row in rows)
        if chance.random() < 0.15:
            x, y = chance.choice([width - 1, chance.randint(0, width)]), chance.randint(0, height)
            viewer.dashboard.wheel(x, y, chance.choice([-1, 1]))
            viewer.dashboard.click(x, y)
            viewer.dashboard.drag(chance.randint(0, height))
        else:
            own = viewer.dashboard.offered()[: -len(viewer.dashboard.keys)]
            keys = own if own and chance.random() < 0.6 else viewer.dashboard.keys
            key = chance.choice([chance.choice(keys).keys.split()[0]] * 9 + ["enter"])
            viewer.press(key, key if len(key) == 1 else None)


@pytest.mark.parametrize("name", ["underfilled", "hpl", "three nodes"])
def test_every_glyph_of_ours_has_an_ascii_form(name):
    viewer = viewer_of(MACHINES[name], 12)
    glyphs = {glyph for key in "1234pnf?" for glyph in text_of(press(viewer, key, (200, 200)))}
    assert [glyph for glyph in glyphs - {"?"} if in_ascii(glyph) == "?"] == []


def test_no_pane_hides_a_key_of_the_whole_screen():
    viewer = viewer_of("underfilled", 3, bytes)
    everywhere = {name for key in viewer.dashboard.keys for name in key.keys.split()}
    for hotkey in "1234Jpnfo":
        press(viewer, hotkey, (120, 40))
        own = viewer.dashboard.offered()[: -len(viewer.dashboard.keys)]
        assert everywhere.isdisjoint(name for key in own for name in key.keys.split())


def test_eight_gpus_keep_all_their_links_and_every_pane_at_eighty_columns():
    text = text_of(viewer_of("underfilled", 12).lines(80, 24))
    assert all(name in text for name in ("1 NVLink", "2 GPUs", "3 Kernels", "4 Ranks"))
    assert [row[1:4] for row in text.splitlines()[4:12]] == [f"{gpu:3}" for gpu in range(8)]
    assert "loses most to" in text.splitlines()[1]


def test_the_jobs_output_shows_without_its_colours_and_with_the_last_state_of_a_progress_bar():
    chunks = [b"\x1b[1;32mepoch 1\x1b[0m [done]\r\n 10%\r 50", b"%\r 90%"]
    viewer = viewer_of("healthy", 2, lambda: chunks.pop(0))
    viewer.update()
    rows = [row.strip("│ ") for row in text_of(press(viewer, "o", (80, 24))).splitlines()]
    assert rows[2:5] == ["epoch 1 [done]", "90%", ""]


def test_a_recording_sends_no_signal():
    viewer = viewer_of("healthy", 2)
    press(viewer, "pk", (80, 24))
    viewer.answer("")
    text = text_of(viewer.lines(80, 24))
    assert text.splitlines()[-1] == " This is a recording."


def test_a_node_without_gpus_says_so_once_and_shows_its_host_instead():
    text = text_of(viewer_of(MACHINES["no GPU"], 12).lines(120, 41))
    assert text.count("no GPU") == 1
    assert all(name in text for name in ("4 Ranks", "p Processes", "host CPU", "Ethernet"))


@pytest.mark.parametrize("size", [(80, 24), (120, 40), (200, 60)])
def test_a_pane_with_nothing_to_show_takes_one_line_below_the_others(size):
    idle_laptop = structs.replace(SCENARIOS["healthy"], gpus=1, links=0, ranks=0)
    rows = text_of(viewer_of(idle_laptop, 3, bytes).lines(*size)).splitlines()
    assert "2 GPUs" in rows[1]
    names = [row.split(" · ")[0].strip() for row in rows[-7:-2]]
    assert names == ["1 NVLink", "3 Kernels", "4 Ranks", "o Output", "p Processes"]
    assert "…" not in "".join(rows)


@pytest.mark.parametrize("width", [80, 120])
def test_the_name_of_a_collective_is_never_cut(width):
    text = text_of(viewer_of("nccl-hang", 12).lines(width, 40))
    assert re.findall(r"AllR[a-z]*…", text) == [] and text.count("AllReduce") > 2


def test_sixteen_gpus_in_a_small_box_are_numbers_in_two_bands():
    text = drawn(GpusPane, simulate(MACHINES["sixteen GPUs"], 6), 60, 10, zoomed=False)
    rows = [row.split() for row in text.splitlines()[1:11]]
    assert [row[0] for row in rows] == ["GPU", "busy", "SMs", "mem", "power"] * 2
    assert rows[0][1:] + rows[5][1:] == [str(gpu) for gpu in range(16)]
    assert rows[3][1:] == ["76"] * 8  # 61 of 80 GiB


def test_hidden_panes_keep_no_snapshot_alive():
    viewer = viewer_of("underfilled", 12)
    for keys in ("1", "2", "3", "4h", "c", "p", "n"):
        press(viewer, keys, (120, 40))
    links = weakref.ref(viewer.scene.snapshot.links)
    job = weakref.ref(viewer.scene.snapshot.ranks.jobs[0])
    press(viewer, "f", (120, 40))
    viewer.player.session.ingest(list(arrivals("underfilled", 13))[-1:])
    viewer.update()
    assert (links(), job()) == (None, None)


def test_the_header_has_the_time_of_day_at_which_the_data_was_taken():
    viewer = viewer_of("healthy", 12)  # from 2027-01-15 08:00:00 UTC
    assert text_of(viewer.lines(80, 24)[:1]).endswith("08:00:12  ● live 1 s")
    assert "08:00:11 · watched 00:00:11" in text_of(press(viewer, ",", (120, 24))[:1])


def test_the_help_can_be_searched():
    viewer = viewer_of("healthy", 2)
    press(viewer, "?/", (100, 30))
    viewer.answer("Signal")
    text = text_of(viewer.lines(100, 30))
    assert all(words in text for words in ("Ranks (4)", "Processes (p)", "send a signal", "search: Signal"))
    assert "sort by" not in text and "Kernels (3)" not in text
    press(viewer, "/", (100, 30))
    viewer.answer("xyzzy")
    assert "Nothing in the help has 'xyzzy'." in text_of(viewer.lines(100, 30))
