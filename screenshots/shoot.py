"""Runs nvtop-py in a terminal, presses keys, and saves a picture of what it shows.

python -m screenshots.shoot --demo hpl --keys f --wait 12 findings.png
python -m screenshots.shoot job.png -- run -- python train.py
"""

import argparse
import sys

from screenshots.picture import picture, save
from tests.support.commands import NVTOP_PY
from tests.support.terminal import Terminal


def shoot(arguments, size, wait_s, pictures):
    """`pictures` maps each path to the keys that lead there from the picture before."""
    with Terminal([*NVTOP_PY, *arguments], size) as terminal:
        terminal.wait_for("quit")
        terminal.pump(wait_s)
        for path, keys in pictures.items():
            terminal.press(*keys)
            terminal.pump(0.6)
            save(picture(terminal.screen), path)


def main():
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--demo", help="a scenario; or give nvtop-py's arguments after --")
    parser.add_argument("--keys", default="", help="separated by spaces")
    parser.add_argument("--size", default="120x40")
    parser.add_argument("--wait", type=float, default=6, help="seconds to watch first")
    args = parser.parse_args(sys.argv[1:split])
    arguments = [*(["demo", args.demo] if args.demo else []), *sys.argv[split + 1 :]]
    shoot(arguments, tuple(map(int, args.size.split("x"))), args.wait, {args.path: args.keys.split()})


if __name__ == "__main__":
    main()
