"""The flags that several commands share, and the plain settings that they are parsed into.

`collect` and `wrap` import this on every node of a job, so it imports little until it is asked for nodes.
"""

import argparse
import contextlib
import os
import pwd
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nvtop_py.collectors.options import MAX_INTERVAL_S, MIN_INTERVAL_S, Options
from nvtop_py.core.errors import UserError
from nvtop_py.core.intervals import interval_for
from nvtop_py.core.settings import (
    CHOICES,
    FindingSettings,
    ScreenSettings,
    chosen_theme,
    finding_ids,
    saved_settings,
    settings_path,
    warn_at_pct,
)

if TYPE_CHECKING:
    from nvtop_py.launch.environment import Probed
    from nvtop_py.transport.channel import Route
    from nvtop_py.transport.live import LiveStream
    from nvtop_py.transport.nodes import NodeChoice


def seconds(text: str, least: float = MIN_INTERVAL_S, most: float = float("inf")) -> float:
    """Parses a length of time, with or without its unit."""
    try:
        value = float(text.removesuffix("s"))
    except ValueError:
        value = float("nan")
    if not least <= value <= most or value == float("inf"):
        limits = f"from {least:g} to {most:g}" if most < float("inf") else f"of at least {least:g}"
        raise argparse.ArgumentTypeError(f"'{text}' is not a number of seconds {limits}")
    return value


def whole_number(what: str, least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        raise argparse.ArgumentTypeError(f"'{text}' is not {what} from {least} to {most}")

    return parse


def gpu_choice(text: str) -> str:
    words = [word.strip() for word in text.split(",")]
    for word in words:
        first, dash, last = word.partition("-")
        if not (word.startswith("GPU-") or (first.isdecimal() and (not dash or last.isdecimal()))):
            raise argparse.ArgumentTypeError(f"'{word}' is no GPU index, range or UUID; try 0,2-3")
    return ",".join(words)


def add_collector_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to measure")
    group.add_argument(
        "--interval",
        dest="interval_s",
        type=lambda text: seconds(text, most=MAX_INTERVAL_S),
        metavar="SECONDS",
        help=f"time between samples, from {MIN_INTERVAL_S} (default: 1, and up to 4 for over 1,024 nodes)",
    )
    group.add_argument("--gpus", type=gpu_choice, metavar="LIST", help="only these GPUs, as 0,2-3 or UUIDs")
    group.add_argument(
        "--no-gpm", dest="gpm", action="store_false", help="leave GPM alone; SM activity is then only a bound"
    )
    group.add_argument(
        "--dcgm",
        action="store_true",
        help="before Hopper, read SM activity from dcgmi; this locks out Nsight",
    )
    group.add_argument(
        "--no-sampling",
        dest="sampling",
        action="store_false",
        help="do not estimate the MPI time of jobs that run without the probe",
    )
    add_stacks_argument(group)
    group.add_argument(
        "--all-users",
        action="store_true",
        help="as root, take the stacks of everybody's jobs without being asked",
    )
    add_user_arguments(group)


def add_stacks_argument(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--no-stacks", dest="stacks", action="store_false", help="never look into a process")


def add_user_arguments(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--user",
        dest="user_lists",
        action="append",
        metavar="NAME",
        help="only this user's jobs and processes; several go by commas",
    )
    parser.add_argument("--mine", action="store_true", help="only your own jobs and processes")


def chosen_users(args: argparse.Namespace) -> tuple[str, ...]:
    """Returns the names of the users to show. A uid that has no name stays a number."""
    names = [name.strip() for names in args.user_lists or () for name in names.split(",")]
    if not all(names):
        raise UserError("--user needs a name, as in --user ada,bob", 2)
    if args.mine:
        names.append(str(os.geteuid()))
    return tuple(dict.fromkeys(map(_user_name, names)))


def _user_name(given: str) -> str:
    try:
        return pwd.getpwuid(int(given)).pw_name
    except (ValueError, KeyError, OverflowError):
        return given


def _check_user(name: str) -> None:
    """A mistyped name would just show nothing."""
    try:
        pwd.getpwnam(name)
    except KeyError:
        if not name.isdecimal():
            raise UserError(f"this node has no user '{name}'", 2) from None


def add_simulation_arguments(parser: argparse.ArgumentParser) -> None:
    from nvtop_py.collectors.simulated.scenarios import SCENARIOS

    parser.add_argument("--simulate", choices=SCENARIOS, help="make up the data of a scenario of the demo")
    parser.add_argument("--real-ranks", action="store_true", help="with --simulate, read real ranks")


def collector_options(args: argparse.Namespace, routes: "Sequence[Route]" = ()) -> Options:
    users, served = chosen_users(args), getattr(args, "connect", None)
    elsewhere = any(getattr(args, name, None) for name in ("hosts", "hostfiles", "job"))
    if users and served:
        raise UserError("a server's own flags decide what it sends; give --user to 'nvtop-py serve'", 2)
    for name in () if elsewhere else users:  # other nodes check their own users
        _check_user(name)
    if args.all_users and (served or (os.geteuid() and not elsewhere)):
        raise UserError(
            "--all-users is for a collector that runs as root; with --connect, give it to 'serve'", 2
        )
    given = {name: getattr(args, name) for name in Options._fields if hasattr(args, name)}
    if given.get("interval_s") is None:
        nodes = sum(len(route.nodes) for route in routes)
        given["interval_s"] = interval_s = interval_for(nodes)
        if interval_s > 1:
            note = f"to keep up with {nodes:,} nodes, each is sampled every {interval_s:g} s; see --interval"
            print(f"nvtop-py: {note}", file=sys.stderr)
    return Options(**given, users=users)


def add_node_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which nodes (default: this one)")
    group.add_argument(
        "-H",
        "--hosts",
        "--host",
        action="append",
        metavar="HOSTS",
        help="through ssh: node[01-08], a,b or a host file",
    )
    group.add_argument(
        "--hostfile", dest="hostfiles", action="append", metavar="FILE", help="plain, Open MPI or Hydra style"
    )
    group.add_argument("--job", metavar="SLURM_ID", help="join a running Slurm job")
    group.add_argument(
        "--connect", action="append", metavar="ADDRESS", help="an 'nvtop-py serve': HOST:PORT or a socket"
    )
    group.add_argument("--via", metavar="'CMD {host}'", help="in place of ssh, as 'docker exec -i {host}'")
    group.add_argument(
        "--remote-command", metavar="CMD", help="nvtop-py on the nodes (default: the same path as here)"
    )
    group.add_argument(
        "--token-file", metavar="FILE", help="for --connect: the server's token (default: $NVTOP_PY_TOKEN)"
    )
    group.add_argument("--tls-ca", metavar="FILE", help="for --connect: the certificate to trust")
    add_collector_arguments(parser)


def node_choice(args: argparse.Namespace) -> "NodeChoice":
    from nvtop_py.transport.nodes import NodeChoice

    given = {name: getattr(args, name) for name in NodeChoice._fields}
    return NodeChoice(**{name: value for name, value in given.items() if value is not None})


def open_chosen_stream(args: argparse.Namespace, fork: bool = False) -> "LiveStream":
    from nvtop_py.transport.live import LiveStream
    from nvtop_py.transport.nodes import routes_to

    routes = routes_to(node_choice(args), fork)
    return LiveStream(routes, collector_options(args, routes))


def add_overwrite_argument(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def add_record_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("recording")
    group.add_argument("--record", metavar="FILE", help="keep the stream, for 'replay' and 'report'")
    add_overwrite_argument(group)


def add_finding_arguments(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--stall",
        dest="stall_s",
        type=lambda text: seconds(text, least=1),
        metavar="SECONDS",
        help="how long ranks may stand still before that is a finding (default: 30)",
    )
    parser.add_argument(
        "--warn-at",
        metavar="PCT",
        help="the loss from which a finding about a job is a warning (default: 15)",
    )
    parser.add_argument("--mute", action="append", metavar="ID,...", help="findings never to show")


def chosen_finding_settings(args: argparse.Namespace, saved: bool = True) -> FindingSettings:
    """Flags beat the settings file."""
    path = settings_path()
    in_file = saved_settings(path) if saved else {}
    given = in_file.get("warn-at") if args.warn_at is None else args.warn_at
    try:
        warn_at = warn_at_pct(given) if given is not None else FindingSettings().warn_at_pct
    except ValueError as error:
        raise UserError(f"--warn-at: {error}", 2) from None
    muted = ",".join(args.mute or [in_file.get("mute", "")])
    return FindingSettings(warn_at, known_finding_ids(muted, "--mute" if args.mute else str(path)))


def known_finding_ids(text: str, where: str) -> tuple[str, ...]:
    """A mistyped id would hide nothing, so it is refused."""
    if muted := finding_ids(text):
        from nvtop_py.session.rules import RULE_BY_ID

        ids = sorted({*RULE_BY_ID, "rank-died"})
        if unknown := [name for name in muted if name not in ids]:
            raise UserError(f"{where}: there is no finding '{unknown[0]}'; choose from {', '.join(ids)}", 2)
    return muted


def add_alert_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on-finding",
        metavar="CMD",
        help="run this shell command when a warning starts or ends, with the finding as JSON on its input",
    )


def add_pause_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pause-for-stacks",
        action="store_true",
        help="at a stall, stop for a moment the ranks whose native stack is incomplete; a system call can "
        "then fail with EINTR",
    )


def may_pause(args: argparse.Namespace) -> bool:
    return getattr(args, "pause_for_stacks", False) and not getattr(args, "readonly", False)


def add_screen_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the screen")
    group.add_argument("--theme", choices=CHOICES["theme"])
    group.add_argument("--colors", choices=CHOICES["colors"], help="'colorblind' avoids red against green")
    group.add_argument("--ascii", dest="glyphs", action="store_const", const="ascii", help="draw only ASCII")
    group.add_argument(
        "--readonly", action="store_true", help="send no signals, pause nothing, and leave DCGM as it is"
    )
    add_finding_arguments(group)


def screen_settings(args: argparse.Namespace, saved: bool = True) -> ScreenSettings:
    """With `saved` it reads the user's settings file, and raises `UserError` if that is bad."""
    theme = chosen_theme({name: getattr(args, name) for name in CHOICES}, saved)
    return ScreenSettings(theme, args.readonly, args.stall_s)


def add_probe_arguments(parser: argparse.ArgumentParser, nccl_log: bool = True) -> None:
    group = parser.add_argument_group("probes")
    group.add_argument("--no-mpi-probe", dest="mpi_probe", action="store_false", help="leave MPI calls alone")
    group.add_argument("--no-cuda-probe", dest="cuda_probe", action="store_false", help="leave kernels alone")
    group.add_argument("--no-nccl-probe", dest="nccl_probe", action="store_false", help="leave NCCL alone")
    group.add_argument(
        "--trace-kernels",
        action="store_true",
        help="time every kernel exactly, also inside graphs, with CUPTI; it can slow a job by a tenth",
    )
    if nccl_log:
        group.add_argument(
            "--nccl-log",
            action="store_true",
            help="have NCCL log which path each pair of GPUs uses, and its warnings",
        )


def chosen_probes(args: argparse.Namespace) -> "Probed":
    from nvtop_py.launch.environment import probe_environment

    return lambda environment: probe_environment(
        environment, args.mpi_probe, args.cuda_probe, args.nccl_probe, args.trace_kernels
    )


def add_command_argument(parser: argparse.ArgumentParser, name: str) -> None:
    parser.usage = f"{parser.prog} [options] -- {name}..."
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def command_of(args: argparse.Namespace, example: str) -> list[str]:
    command: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise UserError(f"no program to run; put it after '--', as in: {example}", 2)
    return command
