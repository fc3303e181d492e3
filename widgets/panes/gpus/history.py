"""Graphs of the selected GPU, or of a host that has none, for an overview that has rows to spare."""

from itertools import islice

from nvtop_py.widgets.base.pane import Pane, Scene
from nvtop_py.widgets.base.text import Line
from nvtop_py.widgets.panes.gpus.graphs import LOWEST, graphs, host_series, series_of
from nvtop_py.widgets.panes.gpus.pane import GpusPane

MAX_GRAPHS = 4


class HistoryPane(Pane):
    name = "History"
    part = "gpus"

    def __init__(self, gpus: GpusPane) -> None:
        super().__init__(gpus.shell)
        self._gpus = gpus

    def update(self, scene: Scene) -> None:
        gpu = self._gpus.selected
        self._series = (
            list(islice(series_of(scene.node, gpu), MAX_GRAPHS)) if gpu else host_series(scene.node)
        )
        self._title = f"GPU {gpu.row.index}" if gpu else "host"
        self._interval_s = scene.node.interval_s

    def wanted_height(self, width: int) -> int:
        return LOWEST

    def draw(self, width: int, height: int) -> list[Line]:
        return graphs(self._series, 0, width, height, self._interval_s)

    def title(self) -> str:
        return self._title
