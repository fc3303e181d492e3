"""Phrases about a run that its text and its HTML page share."""

from collections.abc import Sequence

from nvtop_py.core.columns import seconds as seconds
from nvtop_py.core.columns import share as share
from nvtop_py.core.grouping import grouped
from nvtop_py.core.wording import DASH, clock, memory, number, numbered, plural, rate, volume
from nvtop_py.gpus.columns import energy as energy
from nvtop_py.jobs.rows import JobFigures
from nvtop_py.kernels.columns import dimensions
from nvtop_py.links.rows import LinkRow
from nvtop_py.model.programs import program_name
from nvtop_py.reports.summary.comparison import Change, Launches, Unit
from nvtop_py.reports.summary.findings import TimedFinding
from nvtop_py.reports.summary.summary import Summary


def label(change: Change) -> str:
    """JSON keeps its names for waiting."""
    return {"Imbalance": "Waiting time", "Imbalance share": "Waiting share"}.get(change.name, change.name)


def span(least_and_most: tuple[int, int] | None) -> str:
    return DASH if least_and_most is None else "-".join(map(str, dict.fromkeys(least_and_most)))


def title(summary: Summary) -> str:
    # Of a script's several steps, the first one seen stands for none of the others.
    job = summary.jobs[0] if summary.jobs else None
    if job and (job.ranks or job.processes == 1 or not summary.command):
        return job.program
    return program_name(summary.command.split()) if summary.command else ", ".join(summary.hosts[:3])


def part(summary: Summary) -> str:
    return "-".join(map(clock, summary.part_s or ()))


def placement(job: JobFigures) -> str:
    what = plural(job.processes, "rank") if job.ranks else plural(job.processes, "process", "processes")
    unseen = f" of {job.size:,}" if job.size and job.size > job.processes else ""
    where = f" on {plural(job.nodes, 'node')}, {span(job.ranks_per_node)} per node"
    return f"{what}{unseen}{where if job.processes > 1 else ''}"


def when(finding: TimedFinding, summary: Summary) -> str:
    if finding.overall:
        return "whole part" if summary.part_s else "whole run"
    return when_held(finding.start_s, finding.end_s)


def when_held(start_s: float, end_s: float) -> str:
    start, end = clock(start_s), clock(end_s)
    return start if start == end else f"{start}-{end}"


def which_links(links: Sequence[LinkRow], many_hosts: bool) -> str:
    """Names links in the form 'GPUs 0-3 links 0-17; GPU 4 link 2'."""
    by_gpu = grouped(((link.host, link.gpu), link.link) for link in links)
    alike = grouped(((host, tuple(ids)), gpu) for (host, gpu), ids in by_gpu.items())
    return "; ".join(
        f"{host + ' ' if many_hosts else ''}{numbered('GPU', gpus)} {numbered('link', ids)}"
        for (host, ids), gpus in alike.items()
    )


def link_traffic(summary: Summary) -> str:
    links, sent = summary.own_links, summary.gpu_sum("tx_bytes")
    each = sorted(link.tx_bytes for link in links if link.tx_bytes is not None)
    if sent is None or not links:
        note = next((gpu.link_note for gpu in summary.own_gpus if gpu.link_note), None)
        return note or ("not measured" if links else "no links")
    text = f"{volume(sent)} sent"
    if any(link.raw for link in links):
        text += " with protocol overhead"
    if not each:
        return f"{text}; the driver gives no count per link"
    extremes = " to ".join(dict.fromkeys((volume(each[0]), volume(each[-1]))))
    text += f" on {plural(len(each), 'link')}"
    return f"{text}, {extremes} each" if each[-1] else text


def quiet_links(summary: Summary) -> str:
    """Returns the links that stayed idle, and those that were down; empty if no link has a counter."""
    idle, down, active = (
        [link for link in summary.own_links if link.state == state] for state in ("idle", "down", "active")
    )
    many_hosts = len(summary.hosts) > 1
    parts = [f"{len(down)} down: {which_links(down, many_hosts)}"] if down else []
    if idle:
        parts.append(f"{len(idle) if active else 'all'} stayed idle: {which_links(idle, many_hosts)}")
    elif active:
        parts.append("none stayed idle")
    return "; ".join(parts)


def figure(value: float | None, unit: Unit) -> str:
    if unit in ("count", "ratio"):
        return number(value, 2 if unit == "ratio" else 0)
    words = {"s": seconds, "pct": share, "bytes": volume, "memory": memory, "j": energy, "rate": rate}
    return words[unit](value)


def difference(change: Change) -> str:
    if change.value is None or change.against is None:
        return DASH
    if change.value == change.against:
        return "same"
    if change.unit == "pct":
        return f"{change.value - change.against:+.1f} points"
    if change.unit in ("count", "ratio"):
        return f"{change.value - change.against:+,.{2 if change.unit == 'ratio' else 0}f}"
    if change.change_pct is None:
        return f"+{figure(change.value, change.unit)}"
    return (
        f"×{change.value / change.against:,.0f}" if change.change_pct > 900 else f"{change.change_pct:+.1f}%"
    )


def launches(shapes: Sequence[Launches]) -> str:
    if not shapes:
        return "not launched"
    first = shapes[0]
    bound = "" if first.sms_at_most is None else f", at most {plural(first.sms_at_most, 'SM')}"
    more = f", and {plural(len(shapes) - 1, 'more shape')}" if shapes[1:] else ""
    return f"grid {dimensions(first.grid)}, block {dimensions(first.block)}{bound}{more}"
