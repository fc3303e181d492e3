"""The whole screen as lines: which panes show, where, and which of them a key is for."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

from nvtop_py.core.errors import UserError
from nvtop_py.stacks.rows import ProcessRef
from nvtop_py.widgets.base.box import PADDED_FROM_WIDTH, Shape, boxed
from nvtop_py.widgets.base.page import TextPage
from nvtop_py.widgets.base.pane import Copy, Key, Pane, Scene, Shell
from nvtop_py.widgets.base.text import Line, fit, wrapped
from nvtop_py.widgets.base.viewport import Viewport
from nvtop_py.widgets.footer import Footer
from nvtop_py.widgets.header import header
from nvtop_py.widgets.overview import Place, all_fit, places
from nvtop_py.widgets.panes.findings import FindingsPane, finding_copy, worst_lines
from nvtop_py.widgets.panes.gpus.history import HistoryPane
from nvtop_py.widgets.panes.gpus.pane import GpusPane
from nvtop_py.widgets.panes.help import HelpPage
from nvtop_py.widgets.panes.job_output import JobOutputPane
from nvtop_py.widgets.panes.jobs import JobsPane
from nvtop_py.widgets.panes.kernels.pane import KernelsPane
from nvtop_py.widgets.panes.nodes import NodesPane
from nvtop_py.widgets.panes.nvlink.pane import NvlinkPane
from nvtop_py.widgets.panes.processes.pane import ProcessesPane
from nvtop_py.widgets.panes.ranks.pane import RanksPane
from nvtop_py.widgets.panes.stacks import StacksPane

MIN_WIDTH, MIN_HEIGHT = 30, 10
SIDE_BY_SIDE_FROM = 140
WHEEL_ROWS = 3
# Beside a row for each GPU, the overview needs so many to lead with one job, and with two.
HEIGHTS_FOR_JOB_LINES = (16, 28)
# The panes that a key zooms, in the order of Tab and of the help.
PANES: tuple[type[Pane], ...] = (
    NvlinkPane,
    GpusPane,
    KernelsPane,
    RanksPane,
    JobsPane,
    ProcessesPane,
    NodesPane,
    FindingsPane,
    StacksPane,
)

Kind = TypeVar("Kind", bound=Pane)


def _viewport(place: Place) -> Viewport | None:
    return None if place.pane.empty else place.pane.viewport()


class Dashboard:
    def __init__(self, shell: Shell, footer: Footer, app_keys: Sequence[Key], job_output: bool) -> None:
        self._shell = shell
        self._footer = footer
        self.output = JobOutputPane(shell) if job_output else None
        self._panes = [*(kind(shell) for kind in PANES), *filter(None, [self.output])]
        self._nvlink, self._gpus = self._pane(NvlinkPane), self._pane(GpusPane)
        self._kernels, self._processes = self._pane(KernelsPane), self._pane(ProcessesPane)
        self.ranks, self.nodes = self._pane(RanksPane), self._pane(NodesPane)
        self._jobs, self._top = self._pane(JobsPane), 1  # the panes begin in that row
        self._history = HistoryPane(self._gpus)
        self._zoomed: Pane | None = None
        self._page: Pane | None = None  # help or a text, over whatever is zoomed
        self._scene: Scene | None = None
        self._updated: set[Pane] = set()
        self._drawn: set[Pane] = set()  # a pane that is not drawn cannot take keys
        self._places: list[Place] = []
        self._dragged: Place | None = None  # the box whose scrollbar the mouse holds
        self._padded = False
        self._back = Key("escape", "back", "back to the overview", self._go_back)
        self._help = Key("? f1", "help", "this help; / searches it", self._toggle_help)
        self._all = Key("A", "all", "list every process of this machine, or only the jobs'", self._list_all)
        self._copy = Key(
            "y", "copy", "copy a command line, stacks or text, or else a finding", self._copy_shown
        )
        self.keys = [
            *(Key(pane.hotkey, "", f"zoom {pane.name}", partial(self.toggle, pane)) for pane in self._panes),
            Key("tab", "", "zoom the next pane", self._zoom_next),
            Key("j", "", "show the ranks of the next job", self._next_job),
            self._all,
            self._copy,
            Key("Y", "", "show the same without borders, to select with the mouse", self._show_copy),
            self._back,
            self._help,
            *app_keys,
        ]
        self._app_keys = app_keys

    def _pane(self, kind: type[Kind]) -> Kind:
        return next(pane for pane in self._panes if isinstance(pane, kind))

    def update(self, scene: Scene, calm: bool = False) -> None:
        """At a `calm` tick the overview keeps its jobs, its processes and its reasons for empty panes."""
        self._scene, front = scene, self._page or self._zoomed
        slow = {self._jobs, self._processes, *(pane for pane in self._panes if pane.empty)} - {self.output}
        self._updated.intersection_update(slow if calm and not front else ())
        showing = {self._page, self._zoomed, self._jobs if not front else None}
        for pane in self._drawn - showing - {place.pane for place in self._places}:
            self._drawn.remove(pane)
            pane.release()

    def toggle(self, pane: Pane | None) -> None:
        """Zooms a pane. None, or the pane that is zoomed, gives the overview."""
        self._zoomed = None if pane is self._zoomed and not self._page else pane
        self._page = None
        self._updated.clear()
        if isinstance(self._zoomed, StacksPane) and self._scene:
            self._zoomed.open(self._scene.snapshot)

    def show(self, title: str, text: str) -> None:
        self._page = TextPage(self._shell, title, text)

    def show_stacks(self, process: ProcessRef) -> None:
        """Shows them as a page, so that Escape leads back to the table."""
        assert self._scene
        self._page = page = StacksPane(self._shell)
        page.open(self._scene.snapshot, process)

    def _toggle_help(self) -> None:
        showing = isinstance(self._page, HelpPage)
        self._page = None if showing else HelpPage(self._shell, self.keys, self._panes, self._zoomed)

    def _go_back(self) -> None:
        if self._page:
            self._page = None
        else:
            self.toggle(None)

    def _zoom_next(self) -> None:
        order = [None, *self._panes, None]
        self.toggle(order[order.index(self._zoomed) + 1])

    def _next_job(self) -> None:
        if self._scene:
            self._refresh(self._scene, self.ranks)
        self.ranks.next_job()
        self._updated.discard(self.ranks)

    def _list_all(self) -> None:
        showing = self._zoomed is self._processes and not self._page
        self._processes.list_all(not (showing and self._processes.lists_all))
        if not showing:
            self.toggle(None)
            self.toggle(self._processes)

    def _to_copy(self) -> Copy:
        front = self._page or self._zoomed
        copy = front.copy() if front and front in self._drawn and not front.empty else None
        if copy is None and self._scene and self._scene.findings:
            copy = finding_copy(self._scene.findings[0], self._scene.snapshot.wall_s)
        if not (copy and copy.text):
            raise UserError("There is nothing to copy here.")
        return copy

    def _copy_shown(self) -> None:
        self._shell.copy(self._to_copy())

    def _show_copy(self) -> None:
        what, text = self._to_copy()
        self.show(f"To copy {what}, hold Shift and drag the mouse", text)

    def press(self, key: str, character: str | None) -> None:
        if self._footer.press(character):
            self._updated.clear()
            return
        for choice in self.offered():
            if {key, character} & {*choice.keys.split()}:
                self._updated.discard(self._page or self._zoomed)
                choice.action()
                return

    def offered(self) -> list[Key]:
        """Lists the keys that work now."""
        front = self._page or self._zoomed
        return [*(front.keys() if front in self._drawn and front else ()), *self.keys]

    def _place_at(self, x: int, y: int) -> Place | None:
        return next((place for place in self._places if place.holds(x, y)), None)

    def click(self, x: int, y: int) -> None:
        """Takes hold of a scrollbar, zooms the pane that is there, or hands the click to the zoomed one."""
        place, self._dragged = self._place_at(x, y), None
        if place is None:
            if 0 < y < self._top:
                self.toggle(self._jobs)
            return
        pane, viewport = place.pane, _viewport(place)
        if viewport and viewport.last_top and x == place.x + place.width - 1 and y in place.rows:
            self._dragged = place
            self.drag(y)
        elif not pane.zoomed:
            self.toggle(self._gpus if pane is self._history else pane)
        elif y in place.rows and not pane.empty:
            pane.click(x - 1 - self._padded, y - place.rows.start)
            self._updated.discard(pane)

    def drag(self, y: int) -> None:
        """Takes a move of the mouse with its button held."""
        place = self._dragged
        if place and place in self._places and (viewport := _viewport(place)):
            viewport.drag(y - place.rows.start, len(place.rows))

    def wheel(self, x: int, y: int, notches: int) -> None:
        """Scrolls the pane under the pointer. Where all rows show, a notch moves the cursor by one."""
        if (place := self._place_at(x, y)) and (viewport := _viewport(place)):
            viewport.scroll(notches * (min(WHEEL_ROWS, viewport.page) if viewport.last_top else 1))

    def draw(self, width: int, height: int, playback: str, timeline: Line) -> list[Line]:
        if self._scene is None or width < MIN_WIDTH or height < MIN_HEIGHT:
            need = f"nvtop-py needs at least {MIN_WIDTH}×{MIN_HEIGHT}." if self._scene else ""
            self._places = []
            return [fit(line, width) for line in [*wrapped(need, width), *[[]] * height][:height]]
        if front := self._page or self._zoomed:
            self._refresh(self._scene, front)
        most_lines = 2 if front or height >= 24 else 1  # a finding's cause is at its end
        below = [
            *([timeline] if timeline else []),
            *([] if isinstance(front, FindingsPane) else worst_lines(self._scene, width, most_lines)),
            *self._footer_lines(width),
        ]
        below = below[-(height // 2) :]
        above = [header(self._scene, width, playback)]
        spare = height - len(self._scene.node.gpus.layout.gpus)
        if not front and (most_jobs := sum(spare >= least for least in HEIGHTS_FOR_JOB_LINES)):
            self._refresh(self._scene, self._jobs)
            above += self._jobs.leading_lines(width, most_jobs)
        self._top = len(above)
        middle = self._middle(self._scene, width, height - self._top - len(below))
        return [*above, *middle, *(fit(line, width) for line in below)]

    def _footer_lines(self, width: int) -> list[Line]:
        *app_keys, quit_key = self._app_keys
        if front := self._page or self._zoomed:
            listing = self._all._replace(label="jobs only" if self._processes.lists_all else "all")
            own = [] if front.empty else [*front.keys(), *[self._copy] * front.copies]
            keys = [*[listing] * (front is self._processes), *own]
            return self._footer.lines(keys, [self._back, self._help, quit_key], width)
        named = [pane for pane in self._panes if not pane.hotkey.isdigit()]
        if self._scene and len(self._scene.snapshot.nodes) == 1:
            named.remove(self.nodes)
        hints = [
            Key("1-4", "zoom", "", self._zoom_next),
            *(Key(pane.hotkey, pane.name.lower(), "", self._zoom_next) for pane in named),
        ]
        return self._footer.lines([*hints, *app_keys], [self._help, quit_key], width)

    def _refresh(self, scene: Scene, pane: Pane) -> None:
        pane.zoomed = pane in (self._zoomed, self._page)
        if pane not in self._updated:
            self._updated.add(pane)
            self._drawn.add(pane)
            pane.update(scene)
            if not scene.node.samples and pane.part and pane is not self.ranks:
                pane.empty = scene.node.problem or f"Waiting for the collector on {scene.node.name}."

    def _middle(self, scene: Scene, width: int, height: int) -> list[Line]:
        self._padded = width >= PADDED_FROM_WIDTH
        if front := self._page or self._zoomed:
            shape: Shape = "bare" if isinstance(front, TextPage) else "closed"
            self._places = [Place(front, 0, self._top, width, height, shape)]
        else:
            bands = self._bands(scene, width, height)
            self._places = places(bands, self._extras(scene), (self._top, width, height), self._padded)
        lines: list[Line] = [[] for _ in range(height)]
        for pane, _, y, cells, rows, shape in self._places:
            for row, line in enumerate(
                boxed(pane, cells, rows, self._padded, shape, self._label(scene, pane, cells)), y - self._top
            ):
                lines[row] += line
        return lines

    def _bands(self, scene: Scene, width: int, height: int) -> list[list[Pane]]:
        output: list[Pane] = [self.output] if self.output else []
        panes = [self._nvlink, self._gpus, self._kernels, self.ranks, *output]
        for pane in panes:
            self._refresh(scene, pane)
        if self._gpus.empty and scene.node.samples and not scene.node.gpus.layout.starting:
            # There is no GPU, and one pane is enough to say why.
            panes = [pane for pane in panes if not (pane.empty and pane in (self._nvlink, self._kernels))]
        # All of a GPU's columns need the whole width, unless the screen is wide.
        stacked = width < SIDE_BY_SIDE_FROM and all_fit(panes, width, height, self._padded)
        if stacked or self._gpus.empty or self.ranks.empty:
            return [[pane] for pane in panes]
        return [[self._nvlink], [self._gpus, self.ranks], *([pane] for pane in (self._kernels, *output))]

    def _extras(self, scene: Scene) -> Iterator[Pane]:
        for pane in [self._processes, self._history] if scene.node.samples else []:
            self._refresh(scene, pane)
            yield pane

    def _label(self, scene: Scene, pane: Pane, width: int) -> str:
        node = scene.node
        if not pane.part:
            return ""
        old = node.state in ("stale", "unreachable") and node.samples and pane is not self.ranks
        word = "simulated" if width >= 70 else "sim"
        return " · ".join(filter(None, [word if pane.part in node.simulated else "", "stale" if old else ""]))
