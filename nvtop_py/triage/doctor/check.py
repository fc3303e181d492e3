"""One line of the doctor's report."""

from typing import Literal

from msgspec import Struct

# "note" is a fact that needs no fix.
State = Literal["ok", "note", "limited", "missing"]


class Check(Struct, frozen=True):
    name: str
    state: State
    detail: str
    fix: str | None = None
