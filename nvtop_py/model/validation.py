"""The checks that a node's messages must pass. Only a failure here may be blamed on the node.

A part of a sample whose arrays follow its layout lists their `mismatches`, and a layout whose parts refer
to each other has `is_consistent`.
"""

from typing import get_args, get_type_hints

from nvtop_py.model.encoding import BadMessage
from nvtop_py.model.messages import Hello, Layout, Message, Sample

# No real clock or interval is this far from zero.
MAX_TIME_S = 1e11
MAX_INTERVAL_S = 86_400.0
# What is known of a node before its first layout: every part, with nothing in it.
EMPTY_LAYOUT = Layout(**{part: get_args(kind)[0]() for part, kind in get_type_hints(Layout).items()})


def validate(message: Message, layout: Layout) -> None:
    """Raises `BadMessage`. `layout` is EMPTY_LAYOUT, updated with all that the node has sent."""
    if problem := _problem(message, layout):
        raise BadMessage(f"sent data that does not fit its layout ({problem})")


def _problem(message: Message, layout: Layout) -> str | None:
    if isinstance(message, Sample):
        if not (abs(message.mono_s) < MAX_TIME_S and 0 <= message.wall_s < MAX_TIME_S):
            return "an impossible time"
        for name in Layout.__struct_fields__:
            if mismatches := getattr(getattr(message, name, None), "mismatches", None):
                for array in mismatches(getattr(layout, name)):
                    return f"{name}.{array}"
    elif isinstance(message, Layout):
        for name in Layout.__struct_fields__:
            part = getattr(message, name)
            if hasattr(part, "is_consistent") and not part.is_consistent():
                return f"the layout of its {name}"
    elif isinstance(message, Hello) and not 0 < message.interval_s <= MAX_INTERVAL_S:
        return f"an interval of {message.interval_s:g} s"
    return None
