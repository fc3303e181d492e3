"""Sheets of every view at every size, machine and theme, to look through: python -m screenshots.views DIR"""

import argparse
from itertools import product
from pathlib import Path

import pyte
from PIL import Image

from screenshots.picture import picture
from tests.support.views import MACHINES, SIZES, THEMES, coloured, every_view

GAP = 6


def painted(lines, size, theme):
    screen = pyte.Screen(*size)
    pyte.Stream(screen).feed("".join(f"\x1b[{y}H{row}" for y, row in enumerate(coloured(lines, theme), 1)))
    return picture(screen)


def sheet(pictures, across):
    width, height = (side + GAP for side in pictures[0].size)
    whole = Image.new("RGB", (across * width, -(-len(pictures) // across) * height), "gray")
    for place, one in enumerate(pictures):
        whole.paste(one, (place % across * width, place // across * height))
    return whole


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--theme", choices=THEMES, help="only this one")
args = parser.parse_args()
args.folder.mkdir(parents=True, exist_ok=True)
for machine, size in product(MACHINES, SIZES):
    views = every_view(machine, size).values()
    for theme in [args.theme] if args.theme else THEMES:
        pictures = [painted(lines, size, theme) for lines in views]
        sheet(pictures, 3).save(args.folder / f"{machine}_{size[0]}x{size[1]}_{theme}.png", compress_level=1)
