"""The type of every time in a message. Decoding refuses one that no clock or calendar could hold."""

from typing import Annotated

from msgspec import Meta

MAX_TIME_S = 1e11  # as Unix time, the year 5138

Seconds = Annotated[float, Meta(ge=-MAX_TIME_S / 10, le=MAX_TIME_S)]
