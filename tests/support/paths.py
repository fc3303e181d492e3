"""Where things are."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests" / "support"
PROGRAMS = SUPPORT / "programs"
BUILD = ROOT / "build"
VENV = Path(sys.prefix)
# Real output of other people's machines, which is not ours to commit.
CAPTURES = ROOT.parent / "shared" / "captures"
