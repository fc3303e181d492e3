"""What a pane is, and what it may ask of the screen around it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.processes.rows import ProcessRow
from nvtop_py.session.timeline import PastFinding
from nvtop_py.stacks.rows import ProcessRef
from nvtop_py.widgets.base.text import Line, wrapped
from nvtop_py.widgets.base.viewport import Viewport


class Scene(Struct, frozen=True):
    """What there is to show at one tick."""

    snapshot: Snapshot
    node: Node  # the one that the GPU, link, kernel and process panes show
    findings: Sequence[Finding]
    past: Sequence[PastFinding] = ()
    live: bool = True  # false for a recording


class Key(NamedTuple):
    keys: str  # Textual's names or single characters, separated by spaces; the first is the one shown
    label: str  # for the footer; empty to list it in the help alone
    help: str
    action: Callable[[], object]


def scrolling_keys(view: Viewport, move: Callable[[int], object]) -> list[Key]:
    return [
        Key("up", "", "a line up", lambda: move(-1)),
        Key("down", "", "a line down", lambda: move(1)),
        Key("pageup", "", "a page up", lambda: move(-view.page)),
        Key("pagedown", "", "a page down", lambda: move(view.page)),
        Key("home", "", "the top", lambda: move(-view.length)),
        Key("end", "", "the end", lambda: move(view.length)),
    ]


class Copy(NamedTuple):
    """Text for the clipboard."""

    what: str  # as in "Copied the stacks"
    text: str


class Shell(Protocol):
    def notify(self, text: str) -> None:
        """Shows one line until the next key."""

    def ask(self, prompt: str, text: str, answered: Callable[[str], object]) -> None:
        """Lets the user edit a line; Escape drops it."""

    def confirm(self, question: str, agreed: Callable[[], object]) -> None: ...

    def show(self, title: str, text: str) -> None:
        """Puts a page of plain text over the panes, in a form that can be copied."""

    def copy(self, copy: Copy) -> None:
        """Puts the text on the terminal's clipboard."""

    def all_processes(self) -> Sequence[ProcessRow]:
        """Lists every process of the node that shows, or raises `UserError` with the reason."""

    def open_node(self, name: str) -> None: ...

    def show_stacks(self, process: ProcessRef) -> None: ...

    def take_stacks(self, processes: Sequence[ProcessRef], pause: bool) -> int:
        """Asks for their stacks and returns the request's id, or raises `UserError` with the reason."""

    def signal(self, node: str, pid: int, start_ticks: int, number: int) -> None:
        """Signals a process, after a confirmation, or says why not."""

    def attach(self, node: str, pid: int) -> None:
        """Loads the CUDA probe into a process, after a confirmation, or says why not."""

    def toggle_dcgm(self) -> None:
        """Starts or stops reading DCGM, after a warning."""


class Pane:
    """A box on the screen. `update` is called once a tick while it shows, and then `draw` as often as needed.

    On the overview a pane is small and gets no keys; zoomed, it has the screen and the keys.
    """

    name = ""
    hotkey = ""
    part = ""  # the part of a node's stream that it draws, if it draws one
    copies = False  # whether the footer offers the key for `copy`
    weight = 2  # its claim on rows when the overview has too few

    def __init__(self, shell: Shell) -> None:
        self.shell = shell
        self.zoomed = False
        self.empty: str | None = None  # why there is nothing to show, and what to do

    def update(self, scene: Scene) -> None:
        raise NotImplementedError

    def release(self) -> None:
        """Lets go of the snapshot when the pane is hidden. That of a large cluster has many megabytes."""

    def draw(self, width: int, height: int) -> list[Line]:
        """Draws the inside of the box, unless it is `empty`. The screen pads and cuts the lines."""
        raise NotImplementedError

    def wanted_height(self, width: int) -> int:
        """Says how many lines it could fill on the overview. It is not asked while `empty`."""
        raise NotImplementedError

    def title(self) -> str | Line:
        """Returns what follows the name in the top border. It is called after `draw`."""
        return ""

    def caption(self) -> str | Line:
        """Returns a legend or remark for the bottom border. It is called after `draw`."""
        return ""

    def keys(self) -> Sequence[Key]:
        return ()

    def terms(self) -> Sequence[tuple[str, str]]:
        """Lists each column or glyph with one line that explains it, for the help."""
        return ()

    def viewport(self) -> Viewport | None:
        """Returns what the wheel and the scrollbar move. It is called after `draw`."""
        return None

    def click(self, x: int, y: int) -> None:
        """Takes a click inside the zoomed box."""

    def copy(self) -> Copy | None:
        """Returns what the key for copying takes from the zoomed pane."""
        return None

    def inside(self, width: int, height: int) -> list[Line]:
        return wrapped(self.empty, width, "dim") if self.empty else self.draw(width, height)
