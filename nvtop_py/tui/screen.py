"""Opens the screen on a player. Textual and numpy are imported here, after the collectors have started."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from nvtop_py.core.garbage import collect_less_often, quick_imports
from nvtop_py.core.settings import ScreenSettings
from nvtop_py.transport.stream import CollectorStream

if TYPE_CHECKING:
    from nvtop_py.session.playback.player import Player


def why_no_screen() -> str | None:
    for descriptor, name in enumerate(("input", "output")):
        if not os.isatty(descriptor):
            return f"standard {name} is not a terminal"
    return "TERM is 'dumb'" if os.environ.get("TERM") == "dumb" else None


def _import_asyncio_without_tls() -> None:
    """It loads OpenSSL if it can, which is 4 MiB. Whoever needs `ssl` can still import it."""
    if "ssl" not in sys.modules:
        sys.modules["ssl"] = None  # type: ignore[assignment]
        try:
            import asyncio  # noqa: F401
        finally:
            del sys.modules["ssl"]


def show(
    player: "Player",
    settings: ScreenSettings,
    stream: CollectorStream | None = None,
    job_output: Callable[[], bytes] | None = None,
    trouble: Callable[[], str | None] = lambda: None,
) -> int:
    """Shows the screen until the user quits."""
    with quick_imports():
        from nvtop_py.tui.controls import Controls
        from nvtop_py.tui.first_frame import AlternateScreen
        from nvtop_py.tui.viewer import Viewer

    viewer = Viewer(player, Controls(stream, settings.readonly), job_output, trouble)
    collect_less_often(len(player.session.statuses))
    with AlternateScreen() as alternate:
        if not job_output:  # under `run` the screen must not show before it has the keys, Ctrl-C among them
            alternate.paint(viewer, settings.theme)
        with quick_imports():
            _import_asyncio_without_tls()
            from nvtop_py.tui.app import MonitorApp

        if alternate.signals:
            raise SystemExit(128 + alternate.signals[0])
        app = MonitorApp(viewer, settings.theme, alternate)
        app.run()
    return app.return_code or 0
