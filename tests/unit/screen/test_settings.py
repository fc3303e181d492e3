import pytest

from nvtop_py.core.errors import UserError
from nvtop_py.core.settings import Theme, chosen_theme, save_setting, saved_settings, settings_path
from nvtop_py.widgets.base.palette import Palette


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "settings.conf"
    path.write_bytes('# café\r\n\r\n Theme="Light"  # by day\r\ncolors\t=\t16'.encode(encoding))
    assert saved_settings(path) == {"theme": "light", "colors": "16"}


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("\ntheme = pink", ":2: theme is one of dark, light"),
        ("size = 3", ":1: expected"),
        ("#" * 70_000, "64 KiB"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, named):
    (tmp_path / "settings.conf").write_text(text)
    with pytest.raises(UserError, match=named):
        saved_settings(tmp_path / "settings.conf")


def test_saving_keeps_the_other_lines_and_a_link(tmp_path):
    (tmp_path / "dotfile").write_text("# mine\ntheme = dark\nglyphs = ascii\n")
    (tmp_path / "link").symlink_to("dotfile")
    save_setting(tmp_path / "link", "theme", "light")
    assert (tmp_path / "dotfile").read_text() == "# mine\nglyphs = ascii\ntheme = light\n"


def test_flags_beat_no_color_which_beats_the_file(monkeypatch):
    save_setting(settings_path(), "colors", "colorblind")
    monkeypatch.setenv("NO_COLOR", "")
    assert chosen_theme({}).colors == "colorblind"
    monkeypatch.setenv("NO_COLOR", "1")
    assert chosen_theme({"colors": None}).colors == "none"
    assert chosen_theme({"colors": "16"}).colors == "16"


@pytest.mark.parametrize(("locale", "glyphs"), [("C", "ascii"), ("POSIX", "ascii"), ("C.UTF-8", "unicode")])
def test_the_c_locale_gets_ascii(monkeypatch, locale, glyphs):
    monkeypatch.setenv("LC_ALL", locale)
    assert chosen_theme({}).glyphs == glyphs


def _luminance(color):
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in color.triplet.normalized]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("theme", ["dark", "light"])
@pytest.mark.parametrize("colors", ["full", "colorblind"])
def test_all_but_borders_have_the_contrast_that_wcag_asks_of_graphics(theme, colors):
    for role, style in Palette(Theme(theme, colors)).styles.items():
        darker, lighter = sorted(map(_luminance, (style.color, style.bgcolor)))
        assert role == "border" or (lighter + 0.05) / (darker + 0.05) >= 3, role
