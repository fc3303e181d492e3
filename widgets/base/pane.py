"""What a pane is, and what it may ask of the screen around it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.session.timeline import PastFinding
from nvtop_py.stacks.rows import ProcessRef
from nvtop_py.widgets.base.text import Line, wrapped


class Frame(NamedTuple):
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


class Shell(Protocol):
    def notify(self, text: str) -> None:
        """Show one line until the next key."""

    def ask(self, prompt: str, text: str, answered: Callable[[str], object]) -> None:
        """Let the user edit a line; Escape drops it."""

    def confirm(self, question: str, agreed: Callable[[], object]) -> None: ...

    def show(self, title: str, text: str) -> None:
        """Put a page of plain text over the panes, in a form that can be copied."""

    def open_node(self, name: str) -> None: ...

    def show_stacks(self, process: ProcessRef) -> None: ...

    def take_stacks(self, processes: Sequence[ProcessRef], pause: bool) -> int:
        """Ask for them, and give the request's id. Raises `UserError` with the reason if that cannot be."""

    def signal(self, node: str, pid: int, start_ticks: int, number: int) -> None:
        """Signal a process, after a confirmation, or say why not."""

    def attach(self, node: str, pid: int) -> None:
        """Load the CUDA probe into a process, after a confirmation, or say why not."""

    def toggle_dcgm(self) -> None:
        """Start or stop reading DCGM, after a warning."""


class Pane:
    """A box on the screen. `update` is called once a tick while it shows, and then `draw` as often as needed.

    On the overview a pane is small and gets no keys; zoomed, it has the screen and the keys.
    """

    name = ""
    hotkey = ""
    part = ""  # the part of a node's stream that it draws, if it draws one
    weight = 2  # its claim on rows when the overview has too few

    def __init__(self, shell: Shell) -> None:
        self.shell = shell
        self.zoomed = False
        self.empty: str | None = None  # why there is nothing to show, and what to do

    def update(self, frame: Frame) -> None:
        raise NotImplementedError

    def release(self) -> None:
        """Called when it is hidden, to let go of its snapshot: that of a large cluster has many megabytes."""

    def draw(self, width: int, height: int) -> list[Line]:
        """The inside of the box; not called while `empty`. Lines are padded and cut by the screen."""
        raise NotImplementedError

    def wanted_height(self, width: int) -> int:
        """How many lines it could fill on the overview; not called while `empty`."""
        raise NotImplementedError

    def title(self) -> str | Line:
        """What follows the name in the top border. Called after `draw`."""
        return ""

    def caption(self) -> str | Line:
        """A legend or remark for the bottom border. Called after `draw`."""
        return ""

    def keys(self) -> Sequence[Key]:
        return ()

    def terms(self) -> Sequence[tuple[str, str]]:
        """Each column or glyph with one line that explains it, for the help."""
        return ()

    def click(self, x: int, y: int) -> None:
        """A click inside the zoomed box."""

    def inside(self, width: int, height: int) -> list[Line]:
        return wrapped(self.empty, width, "dim") if self.empty else self.draw(width, height)
