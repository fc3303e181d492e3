"""`nvtop-py stacks`: where every rank is now, with equal stacks merged."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby

from nvtop_py.cli.options import add_node_arguments, collector_options, node_choice, seconds, whole_number
from nvtop_py.collectors.options import MIN_INTERVAL_S
from nvtop_py.core.errors import UserError
from nvtop_py.core.wording import plural
from nvtop_py.model.stacks import Frame
from nvtop_py.reports.plain_text import paragraphs, print_json, print_sections
from nvtop_py.session.stack_query import ask_for_stacks
from nvtop_py.stacks.rows import Group, group_heading, group_lines, merge, thread_frames
from nvtop_py.transport.nodes import open_stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pid = whole_number("a process id", 1, 2**22)
    parser.add_argument(
        "pids", nargs="*", type=pid, metavar="PID", help="default: all ranks and GPU processes"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--window",
        dest="window_s",
        type=lambda text: seconds(text, most=10),
        default=1.0,
        metavar="SECONDS",
        help="how long to sample (default: 1)",
    )
    parser.add_argument(
        "--pause",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="where sampling does not give a whole native stack, stop that thread for a moment; "
        "a system call such as epoll_wait then fails with EINTR",
    )
    add_node_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = collector_options(args)._replace(interval_s=MIN_INTERVAL_S, sampling=False)
    with closing(open_stream(node_choice(args), options)) as stream:
        answers = ask_for_stacks(stream, dict.fromkeys(args.pids), args.window_s, args.pause)
    groups = merge(answers.processes)
    if args.json:
        print_json(
            {"groups": list(map(_json, groups)), "left_out": answers.left_out, "problems": answers.problems}
        )
    elif groups:
        left_out = [f"{plural(answers.left_out, 'more process', 'more processes')} were not looked into."]
        jobs = groupby(groups, key=lambda group: group.members[0].job)
        print_sections(
            [*(list(_job_lines(list(own))) for _, own in jobs), left_out if answers.left_out else []]
        )
    if answers.problems:
        (node, problem), *others = answers.problems.items()
        raise UserError(f"{node}: {problem}" + (f" (and {len(others)} more)" if others else ""))
    if not groups:
        raise UserError(
            "no rank or GPU process " + ("has that pid" if args.pids else "is running; name a PID")
        )
    return 0 if any(group.location.frames for group in groups) else 1


def _job_lines(groups: Sequence[Group]) -> Iterator[str]:
    job = groups[0].members[0].job
    if job:
        yield f"{groups[-1].program} ({job})"
    for group in groups:
        yield f"  {group_heading(group)}"
        yield from (f"  {'  ' * depth}{text}" for depth, text, _ in group_lines(group))
        yield from paragraphs(group.notes, "      Note: ")


def _frames(frames: Sequence[Frame]) -> list[dict[str, object]]:
    return [{"function": f.function, "file": f.file, "line": f.line, "offset": f.offset} for f in frames]


def _json(group: Group) -> dict[str, object]:
    awaited = group.location.awaited
    return {
        "job": group.members[0].job,
        "program": group.program,
        "ranks": sorted(member.rank for member in group.members if member.rank is not None),
        "processes": [{"host": m.host, "pid": m.pid, "rank": m.rank} for m in group.members],
        "activity": group.location.activity,
        "file": group.location.file or (awaited and awaited.file),
        "time_pct": round(100 * group.location.share, 1) if group.location.frames else None,
        "frames": _frames(group.location.frames),
        "thread": group.first.thread,
        "threads": [
            {
                "name": thread.name,
                "count": thread.count,
                "cpu_pct": round(100 * thread.on_core, 1),
                "frames": _frames(thread_frames(thread)),
            }
            for thread in group.first.threads
        ],
        "idle_threads": group.first.idle_threads,
        "holders": [{"pid": h.pid, "program": h.program} for h in awaited.holders] if awaited else None,
        "notes": group.notes,
    }
