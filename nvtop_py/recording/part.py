"""The part of a recording that `--from` and `--to` choose."""

from collections.abc import Iterable, Iterator

from nvtop_py.core.errors import UserError
from nvtop_py.model.messages import Hello, Layout
from nvtop_py.recording.time_text import offset_of, span_text
from nvtop_py.transport.stream import Arrival


def chosen_part(first: str | None, last: str | None, wall_s: float, length_s: float) -> tuple[float, float]:
    """Returns its start and end, in seconds from the start of the recording."""
    from_s = 0.0 if first is None else offset_of(first, wall_s, length_s)
    to_s = length_s if last is None else offset_of(last, wall_s, length_s, after_s=max(from_s, 0) + 60)
    from_s, to_s = max(from_s, 0.0), min(to_s, length_s)
    if from_s >= to_s:
        raise UserError(
            f"--from and --to leave nothing of a recording that runs {span_text(wall_s, length_s)}", 2
        )
    return from_s, to_s


def within(arrivals: Iterable[Arrival], from_s: float, to_s: float) -> Iterator[Arrival]:
    """With times that count from `from_s`. Of what came before, only each node's latest state is left."""
    hellos: dict[str, Hello] = {}
    layouts: dict[str, Layout] = {}
    for node, message, viewer_s in arrivals:
        if viewer_s > to_s:
            break
        if viewer_s >= from_s:
            for earlier in (hellos.pop(node, None), layouts.pop(node, None)):
                if earlier:
                    yield Arrival(node, earlier, viewer_s - from_s)
            yield Arrival(node, message, viewer_s - from_s)
        elif isinstance(message, Hello):
            hellos[node] = message
        elif isinstance(message, Layout):
            layouts[node] = layouts.get(node, Layout()).updated(message)
