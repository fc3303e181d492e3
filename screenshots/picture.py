"""Paints a terminal's screen as a picture. Needs Pillow and the DejaVu fonts."""

from functools import cache

from PIL import Image, ImageDraw, ImageFont

CELL_WIDTH, CELL_HEIGHT, MARGIN = 9, 18, 8
NAMED = {
    "black": "000000", "red": "cd3131", "green": "0dbc79", "brown": "e5e510", "blue": "2472c8",
    "magenta": "bc3fbc", "cyan": "11a8cd", "white": "e5e5e5",
}  # fmt: skip


def _colour(name, default):
    name = default if name == "default" else NAMED.get(name.removeprefix("bright"), name)
    return f"#{name}"


def _block(glyph):
    """The part of a cell that a block glyph fills, as width and height. Terminals draw these themselves."""
    if glyph and glyph in "▁▂▃▄▅▆▇█":
        return 1, ("▁▂▃▄▅▆▇█".index(glyph) + 1) / 8
    if glyph and glyph in "▏▎▍▌▋▊▉":
        return ("▏▎▍▌▋▊▉".index(glyph) + 1) / 8, 1
    return None


@cache
def _font(bold):
    return ImageFont.truetype(f"DejaVuSansMono{'-Bold' * bold}.ttf", 15)


@cache
def _tile(cell):
    ink, paper = _colour(cell.fg, "cccccc"), _colour(cell.bg, "000000")
    if cell.reverse:
        ink, paper = paper, ink
    tile = Image.new("RGB", (CELL_WIDTH, CELL_HEIGHT), paper)
    if block := _block(cell.data):
        right, top = max(round(block[0] * CELL_WIDTH) - 1, 0), CELL_HEIGHT - round(block[1] * CELL_HEIGHT)
        ImageDraw.Draw(tile).rectangle((0, top, right, CELL_HEIGHT), ink)
    else:
        ImageDraw.Draw(tile).text((0, 0), cell.data, ink, _font(cell.bold))
    return tile


def picture(screen):
    size = (screen.columns * CELL_WIDTH + 2 * MARGIN, screen.lines * CELL_HEIGHT + 2 * MARGIN)
    image = Image.new("RGB", size, _colour(screen.buffer[0][0].bg, "000000"))
    for y in range(screen.lines):
        for x in range(screen.columns):
            image.paste(_tile(screen.buffer[y][x]), (MARGIN + x * CELL_WIDTH, MARGIN + y * CELL_HEIGHT))
    return image


def save(image, path):
    image.quantize(255, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(path, optimize=True)
