"""How much one node may send. A collector that has gone wild must not fill the viewer's time or memory."""

from nvtop_py.model.messages import Event, Message

# A small message counts as this many bytes, since taking it costs more than its size says.
_EVENT_BYTES = 2**12
_OTHER_BYTES = 2**16
# In a window that is 1,024 samples or 16,384 events. The shortest interval brings 50 samples.
WINDOW_S = 10.0
WINDOW_BYTES = 64 * 2**20


class Allowance:
    def __init__(self, now_s: float) -> None:
        self._window_ends_s = self._read_s = now_s
        self._left_bytes = 0.0

    def admits(self, message: Message, size_bytes: int, now_s: float) -> bool:
        if now_s >= self._window_ends_s:
            # A viewer that was stopped finds a backlog, which is no fault of the node's.
            self._left_bytes = WINDOW_BYTES * (1 + (now_s - self._read_s) / WINDOW_S)
            self._window_ends_s = now_s + WINDOW_S
        self._read_s = now_s
        self._left_bytes -= max(size_bytes, _EVENT_BYTES if isinstance(message, Event) else _OTHER_BYTES)
        return self._left_bytes >= 0


def flood_reason(last: Message) -> str:
    kind = f"{last.kind} event" if isinstance(last, Event) else type(last).__name__.lower()
    return f"floods us with {kind}s, far faster than a collector sends them"
