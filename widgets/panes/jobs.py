"""Each job's pace, where its time goes, and what it loses most to."""

from collections.abc import Sequence
from functools import cached_property

from nvtop_py.budget.hot import hot_places
from nvtop_py.budget.losses import HOT_COLUMNS, LOOKS, budget_bar, largest_loss, shown_parts
from nvtop_py.budget.times import JobTime, job_times
from nvtop_py.core.columns import Column, figure, telling, text_of
from nvtop_py.core.finding import Finding
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import DASH, duration, number, percent, plural
from nvtop_py.model.ranks import base_job
from nvtop_py.pace.tracks import JobPace, pace_of
from nvtop_py.widgets.base.pane import Key, Pane, Scene, Shell
from nvtop_py.widgets.base.table import ScrolledTable, drawn
from nvtop_py.widgets.base.text import (
    SEPARATOR,
    Line,
    Role,
    beside,
    fit,
    joined,
    sparkline,
    whole_parts,
    wrapped,
)
from nvtop_py.widgets.base.viewport import Viewport

SLOW_PCT = 90.0
MIN_DETAIL_ROWS = 4


class JobLine:
    """A row of the table. Its figures are worked out only if it shows."""

    def __init__(self, job: JobTime, pace: JobPace, findings: Sequence[Finding]) -> None:
        self.job, self.pace, self.findings = job, pace, findings
        self.user = job.first.user if job.first else ""

    @cached_property
    def loss(self) -> Line:
        own = [finding for finding in self.findings if base_job(finding.job or "") == self.job.id]
        role: Role = "warning" if any(finding.severity != "info" for finding in own) else "plain"
        if any(finding.id == "rank-stalled" and finding.severity != "info" for finding in own):
            return [("a hang", "critical")]
        loss = largest_loss(self.job.id, self.job.budget, own)
        return [(loss.text, role), (f" ({percent(loss.pct)})", "dim")] if loss else []

    def pace_cell(self, width: int) -> Line:
        pace_pct = self.pace.recently.pace_pct
        role: Role = "warning" if (pace_pct or 100) < SLOW_PCT else "accent"
        # Half of the usual speed is the floor, so that a drop of a tenth shows.
        shares = [float("nan") if pct is None else max(pct / 50 - 1, 0) for pct in self.pace.past_pct]
        return [(f"{percent(pace_pct):>4} ", role), (text_of(sparkline(shares, width - 5)).lstrip(), role)]


def _tflops(value: float | None) -> str:
    return DASH if value is None else f"~{number(value, 1 if value < 10 else 0)}"


COLUMNS: tuple[Column[JobLine], ...] = (
    Column("job", "its program", 10, lambda row, _: row.job.program, lambda row: row.job.program, True, 30),
    Column("user", "who owns it", 6, lambda row, _: row.user, lambda row: row.user, True, optional=2),
    figure("ranks", "how many it has", 5, lambda row: row.job.size if row.job.rows else None, number, 4),
    figure("GPUs", "how many it holds", 4, lambda row: row.job.gpu_count or None, number, optional=3),
    figure("step", "the time after which it repeats", 6, lambda row: row.pace.recently.step_s, duration, 1),
    Column(
        "pace",
        "its speed over time; 100% is its usual",
        10,
        lambda row, width: row.pace_cell(width),
        lambda row: row.pace.recently.pace_pct,
        left=True,
        grow=12,
    ),
    figure(
        "TFLOP/s", "estimated from GPU counters", 7, lambda row: row.pace.recently.tflops_per_s, _tflops, 5
    ),
    Column(
        "time",
        "where its time goes; it sorts by the part that is not work",
        9,
        lambda row, _: budget_bar(row.job.budget),
        lambda row: -row.job.budget.work_pct,
        left=True,
        grow=14,
    ),
    Column("loses most to", "its largest loss", 25, lambda row, _: row.loss or DASH, left=True, grow=6),
)


class JobsPane(Pane):
    name = "Jobs"
    hotkey = "J"

    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self._table = ScrolledTable(
            shell, COLUMNS, lambda row: row.job.id, lambda row: f"{row.job.program} {row.user} {row.job.id}"
        )
        self._rows: list[JobLine] = []

    def update(self, scene: Scene) -> None:
        jobs = job_times(scene.snapshot, WINDOW_S).values()
        self._rows = [JobLine(job, pace_of(scene.snapshot, job.id), scene.findings) for job in jobs]
        self._table.fill(self._rows)
        self.empty = (
            None if self._rows else "No job has ranks or holds a GPU. `nvtop-py run` watches any program."
        )

    def release(self) -> None:
        self._rows = []
        self._table.fill([])

    def leading_lines(self, width: int, most: int) -> list[Line]:
        """Gives the overview a line for each of the first jobs of which anything is known."""
        known = [row for row in self._rows[: 4 * most] if row.job.budget.unknown_pct < 100][:most]
        hint: Line = [("  J", "key"), (f" {plural(len(self._rows), 'job')} ", "dim")]
        name_width = min(max((len(row.job.program) for row in known), default=0), width // 5)
        lines = [self._leading_line(row, name_width, width - len(hint[1][0]) - 3) for row in known]
        return [beside(line, [] if number else hint, width) for number, line in enumerate(lines)]

    @staticmethod
    def _leading_line(row: JobLine, name_width: int, width: int) -> Line:
        figures, budget = row.pace.recently, row.job.budget
        start: Line = [(" ", "plain"), *fit([(row.job.program, "strong")], name_width), ("  ", "plain")]
        start += [*fit(drawn(budget_bar(budget), width // 7), width // 7), ("  ", "plain")]
        facts: list[str | Line] = [
            [("loses most to ", "dim"), *row.loss] if row.loss else shown_parts(budget)[0][1],
            [("pace ", "dim"), *row.pace_cell(5 + width // 14)] if figures.pace_pct else "",
            [("step ", "dim"), (duration(figures.step_s), "plain")] if figures.step_s else "",
            f"{_tflops(figures.tflops_per_s)} TFLOP/s" if figures.tflops_per_s else "",
        ]
        return whole_parts([*start, *joined(facts)], width)

    def draw(self, width: int, height: int) -> list[Line]:
        self._table.columns = telling(COLUMNS, self._rows[:height]) if len(self._rows) < height else COLUMNS
        rows = min(len(self._table.rows) + 1, max(height // 2, height - 14))
        lines, current = self._table.draw(width, rows, cursor=True), self._table.current
        if current and (room := height - len(lines) - 1) >= MIN_DETAIL_ROWS:
            lines += [[], *self._details(current, width, room)]
        return lines

    def _details(self, row: JobLine, width: int, height: int) -> list[Line]:
        job, full_in_s = row.job, row.pace.recently.memory_full_in_s
        iteration_s = row.pace.recently.iteration_s
        about = [
            job.id,
            f"iteration {duration(iteration_s)}" if iteration_s else "",
            f"memory full in {duration(full_in_s)}" if full_in_s else "",
        ]
        lines = [joined([[(job.program, "strong")], *about])]
        lines += [fit(drawn(budget_bar(job.budget), width), width), []]
        legend: list[Line] = [
            [(look.glyph, look.role), (f" {text}", "plain")] for look, text in shown_parts(job.budget)
        ]
        lines += [
            joined(legend[first : first + width // 18], "   ") for first in range(0, len(legend), width // 18)
        ]
        for finding in row.findings:
            if base_job(finding.job or "") == job.id and len(lines) < height // 2:
                lines += wrapped(finding.summary, width, "plain" if finding.severity == "info" else "warning")
        hot = ScrolledTable(self.shell, HOT_COLUMNS, id)
        hot.fill(hot_places((profile, 1) for profile in job.profiles))
        no_stacks = wrapped("Its functions show once its stacks have been sampled.", width, "dim")
        return [*lines, [], *(hot.draw(width, height - len(lines) - 1, False) if hot.rows else no_stacks)]

    def title(self) -> str | Line:
        simulated = any(node.simulated for row in self._rows[:1] for node in row.job.nodes)
        return joined([plural(len(self._rows), "job"), [("simulated", "simulated")] if simulated else ""])

    def caption(self) -> str:
        return SEPARATOR.join(filter(None, [self._table.remark(), f"last {WINDOW_S:.0f} s"]))

    def keys(self) -> Sequence[Key]:
        return self._table.keys()

    def terms(self) -> Sequence[tuple[str, str]]:
        columns = [(column.title, column.help) for column in COLUMNS]
        return [*columns, *((f"{look.glyph} {part}", look.help) for part, look in LOOKS.items())]

    def viewport(self) -> Viewport | None:
        return self._table

    def click(self, x: int, y: int) -> None:
        self._table.click(x, y)
