"""The interface of a source, and a worker thread for calls that may block."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Generic, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from nvtop_py.model.messages import Event, Layout
from nvtop_py.model.requests import Request

Question = TypeVar("Question")
Answer = TypeVar("Answer")


class Moment(NamedTuple):
    mono_s: float
    wall_s: float
    tables: bool  # also read what changes slowly or is large
    layout: Layout  # the latest of every part, this tick's for the sources that came before
    requests: tuple[Request, ...] = ()  # since the last tick; each source picks out its own
    users: tuple[str, ...] = ()  # if any are named, other users' processes are left out


class Reading(NamedTuple):
    layout: Struct  # hand back the same object while nothing changes: comparing is then free
    sample: Struct | None = None
    events: tuple[Event, ...] = ()


class Source(Protocol):
    def read(self, tick: Moment) -> Reading: ...

    def close(self) -> None:
        return None  # a source that holds nothing inherits this


class Worker(Generic[Question, Answer]):
    """Calls a function that may never return, one call at a time, on a thread of its own."""

    def __init__(self, name: str, function: Callable[[Question], Answer]) -> None:
        self.busy = False
        self._function = function
        self._questions: SimpleQueue[tuple[Question] | None] = SimpleQueue()
        self._answers: SimpleQueue[Answer | Exception] = SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def _serve(self) -> None:
        while (asked := self._questions.get()) is not None:
            try:
                self._answers.put(self._function(asked[0]))
            except Exception as error:
                self._answers.put(error)

    def ask(self, question: Question) -> None:
        """Start a call, unless the previous one has not been answered yet."""
        if not self.busy:
            self.busy = True
            self._questions.put((question,))

    def answer(self, timeout_s: float) -> Answer | None:
        """Returns the result, or None if the call is still under way. The call's exception is raised here."""
        try:
            result = self._answers.get(timeout=max(timeout_s, 0))
        except Empty:
            return None
        self.busy = False
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._questions.put(None)
