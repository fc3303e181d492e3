"""Findings: the worst in one line, all of them with evidence and advice, and those that are over."""

from collections.abc import Sequence

from nvtop_py.core.finding import Finding, Severity, owner_text
from nvtop_py.core.wording import percent, plural, time_of_day
from nvtop_py.session.rules import too_early
from nvtop_py.session.timeline import PastFinding
from nvtop_py.stacks.unjudged import unjudged_text
from nvtop_py.widgets.base.page import UNWRAPPED, Page, unwrapped_text
from nvtop_py.widgets.base.pane import Copy, Key, Scene, Shell
from nvtop_py.widgets.base.text import Line, Role, beside, joined, selected, width_of, wrapped

MAX_SHOWN = 200
_MARKS: dict[Severity, tuple[str, Role]] = {
    "critical": ("✕", "critical"),
    "warning": ("▲", "warning"),
    "info": ("○", "accent"),
}


def _heading(finding: Finding, when: str, width: int, many_nodes: bool) -> list[Line]:
    mark, role = _MARKS[finding.severity]
    title: list[Line] = [[(f"{mark} {finding.severity}", role)], [(finding.id, "heading")]]
    if (finding.lost_pct or 0) >= 0.5:
        title.append([(f"costs {percent(finding.lost_pct)}", "plain")])
    where = f"on {finding.host}" if many_nodes and finding.host else ""
    facts = ", ".join(filter(None, (when, where, owner_text(finding))))
    whole = joined([*title, [(facts, "dim")] if facts else []])
    return [whole] if width_of(whole) <= width else [joined(title), *wrapped(facts, width, "dim", "  ")]


def _finding_lines(finding: Finding, width: int, wall_s: float | None, many_nodes: bool) -> list[Line]:
    since = f"since {time_of_day(finding.since_s, wall_s)}" if finding.since_s else ""
    return [
        *_heading(finding, since, width, many_nodes),
        *wrapped(finding.summary, width, "strong", "  "),
        *wrapped(finding.evidence, width, "plain", "    ", hang=2),
        *wrapped(f"→ {finding.advice}", width, "good", "  ", hang=2),
    ]


def finding_copy(finding: Finding, wall_s: float | None) -> Copy:
    """It always names the node, since whoever gets it does not see the screen."""
    return Copy(f"the finding {finding.id}", unwrapped_text(_finding_lines(finding, UNWRAPPED, wall_s, True)))


def _unjudged(scene: Scene) -> str:
    """The rules pass over a silent node, so having no finding says nothing about it."""
    stale = [node.name for node in scene.snapshot.nodes.values() if node.state == "stale"]
    if not stale:
        return unjudged_text(scene.snapshot)
    return f"Not judged: the data of {stale[0] if len(stale) == 1 else plural(len(stale), 'node')} is stale."


def worst_lines(scene: Scene, width: int, most: int) -> list[Line]:
    if not scene.findings:
        calm = f"No findings now; f lists {len(scene.past):,} earlier." if scene.past else "No findings."
        return [[(f" {_unjudged(scene) or calm}", "dim")]]
    worst, others = scene.findings[0], len(scene.findings) - 1
    mark, role = _MARKS[worst.severity]
    hint: Line = [("  f", "key"), (f" {others} more " if others else " why ", "dim")]
    summary = (
        f"{worst.host}: {worst.summary}" if worst.host and len(scene.snapshot.nodes) > 1 else worst.summary
    )
    pieces = [line[0][0] for line in wrapped(summary, width - 3 - width_of(hint))]
    texts = [*pieces[: most - 1], " ".join(pieces[most - 1 :])][: len(pieces)]
    lines: list[Line] = [[(f" {' ' if more else mark} {text}", role)] for more, text in enumerate(texts)]
    return [*lines[:-1], beside(lines[-1], hint, width)]


class FindingsPane(Page):
    name = "Findings"
    hotkey = "f"

    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self._findings: Sequence[Finding] = ()
        self._past: Sequence[PastFinding] = ()
        self._wall_s: float | None = None
        self._many_nodes = False
        self._unjudged = ""
        self._remarks: list[str] = []
        self._chosen: int | None = None  # the position of the finding to copy
        self._rows: list[range] = []  # those of each finding

    def update(self, scene: Scene) -> None:
        self._findings, self._past, self._wall_s = scene.findings, scene.past, scene.snapshot.wall_s
        self._many_nodes = len(scene.snapshot.nodes) > 1
        if (self._chosen or 0) >= len(self._findings):
            self._chosen = None
        self._unjudged = _unjudged(scene)
        waiting = too_early(scene.snapshot)
        self._remarks = [f"It is too early to look for {', '.join(waiting)}."] if waiting else []
        self._remarks += [
            f"The collector on {node.name}: {event.text}"
            for node in scene.snapshot.nodes.values()
            for event in node.events
            if event.kind == "fault"
        ][:MAX_SHOWN]

    def title(self) -> str:
        return plural(len(self._findings), "finding")

    def lines(self, width: int) -> list[Line]:
        lines: list[Line] = []
        if self._unjudged:
            lines += [*wrapped(self._unjudged, width, "warning"), []]
        elif not self._findings:
            lines += [[("Nothing is wrong now." if self._past else "Nothing looks wrong.", "good")], []]
        self._rows = []
        for position, finding in enumerate(self._findings[:MAX_SHOWN]):
            first, *rest = _finding_lines(finding, width, self._wall_s, self._many_nodes)
            self._rows.append(range(len(lines), len(lines) + 1 + len(rest)))
            lines += [selected(first) if position == self._chosen else first, *rest, []]
        if (hidden := len(self._findings) - MAX_SHOWN) > 0:
            lines += wrapped(f"And {hidden:,} more; `nvtop-py status` lists them all.", width, "dim")
        lines += [line for remark in self._remarks for line in wrapped(remark, width, "dim")]
        if self._past and self._remarks:
            lines.append([])
        return lines + self._past_lines(width)

    def copy(self) -> Copy | None:
        return (
            super().copy()
            if self._chosen is None
            else finding_copy(self._findings[self._chosen], self._wall_s)
        )

    def keys(self) -> Sequence[Key]:
        return [
            Key("right", "select", "select the next finding, to copy it alone", lambda: self._choose(1)),
            Key("left", "", "select the finding before", lambda: self._choose(-1)),
            *super().keys(),
        ]

    def _choose(self, step: int) -> None:
        choices = [None, *range(len(self._rows))]
        self._chosen = choices[(choices.index(self._chosen) + step) % len(choices)]
        if self._chosen is not None:
            self.view.reveal(self._rows[self._chosen][-1])
            self.view.reveal(self._rows[self._chosen][0])

    def click(self, x: int, y: int) -> None:
        self._chosen = next((n for n, rows in enumerate(self._rows) if self.view.top + y in rows), None)

    def _past_lines(self, width: int) -> list[Line]:
        lines: list[Line] = [[("Earlier, and over now", "heading")]] if self._past else []
        for past in self._past[:MAX_SHOWN]:
            began, ended = (
                time_of_day(at_s, self._wall_s) for at_s in (past.began_wall_s, past.ended_wall_s)
            )
            lines += _heading(past.finding, f"{began} to {ended}", width, self._many_nodes)
            lines += wrapped(past.finding.summary, width, "plain", "  ")
        return lines
