"""The three stretches of time over which totals are given."""

from typing import Literal

# "start": since each job began, even if nobody watched then. This is the whole run.
# "watching": since the first sample. This is the part of a recording that `--from` chooses.
# "recently": over the last seconds.
Since = Literal["start", "watching", "recently"]
