"""The process table, and the signals that it sends."""

from unittest.mock import Mock

import pytest
from rich.cells import cell_len

from nvtop_py.model.host import HostSample
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.processes import USAGE, ProcessInfo, ProcessLayout, ProcessSample
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.panes.processes.pane import ProcessesPane
from tests.support.simulation import drawn, simulate

HOSTILE = ("[/data]", "[bold]", "\x1b[2J", "訓練", "\\xff")


def cluster_of(*processes):
    session = Session()
    session.ingest([Arrival("a", Layout(processes=ProcessLayout(processes)), 0)])
    return session


@pytest.fixture
def pane():
    return ProcessesPane(Mock(spec=Shell))


def test_a_row_has_user_gpu_memory_time_rank_slurm_job_container_and_command():
    row = drawn(ProcessesPane, simulate("hpl", 10), 198, 12).splitlines()[6].split()
    assert row[:3] == ["41003", "demo", "3"]
    assert row[-7:] == ["6.2", "GiB", "00:42:20", "3", "4417", row[-2], "xhpl"]
    assert row[-2].startswith("docker:3f9c")


def test_htops_key_sorts_by_memory_and_a_filter_keeps_what_matches(pane):
    session = simulate("healthy", 6)
    assert drawn(pane, session, 120, 12, keys="M").splitlines()[4].split()[0] == "41007"
    drawn(pane, session, 120, 12, keys="/")
    pane.shell.ask.call_args.args[2]("41002")
    table, _, details = drawn(pane, session, 120, 12).partition("─")
    assert [line.split()[0] for line in table.splitlines()[4:]] == ["41002"]
    assert "rank 2 of 8" in details


def test_each_jobs_tree_starts_at_the_nearest_ancestor_that_its_processes_share():
    above = ((5, "mpirun"), (2, "bash"), (1, "init"))
    session = cluster_of(
        ProcessInfo(11, command=("app",), ancestors=((10, "sh"), *above)),
        ProcessInfo(12, command=("helper",), ancestors=((11, "app"), (10, "sh"), *above)),
        ProcessInfo(13, command=("app",), ancestors=above),
        ProcessInfo(20, command=("other",), job="other", ancestors=((19, "tmux"), (1, "init"))),
    )
    header, *lines = drawn(ProcessesPane, session, 100, 12, keys="t").splitlines()[1:]
    shown = [line[header.index("command") :] for line in lines]
    assert shown == ["mpirun", "├ sh", "│ └ app", "│   └ helper", "└ app", "tmux", "└ other"]


@pytest.mark.parametrize("width", [0, 1, 38, 78, 198])
@pytest.mark.parametrize("keys", ["", "t"])
def test_hostile_commands_and_looping_parents_draw_as_text_at_any_size(width, keys):
    session = cluster_of(
        ProcessInfo(3, command=("x", *HOSTILE), user="\x1b]0;", ancestors=((2, "\x07"),)),
        ProcessInfo(8, ancestors=((9, "a"), (8, "b"))),
    )
    text = drawn(ProcessesPane, session, width, 5, keys=keys)
    assert all(line.isprintable() and cell_len(line) <= width for line in text.splitlines())
    assert width < 198 or "[/data] [bold] \\x1b[2J 訓練 \\xff" in text


def test_a_command_that_is_too_long_loses_its_folders_before_its_scripts_name():
    session = cluster_of(ProcessInfo(3, command=("/usr/bin/python", "/home/ada/work/models/big/train.py")))
    assert "python …/train.py" in drawn(ProcessesPane, session, 78, 3)
    assert "python /home/ada/work/models/big/train.py" in drawn(ProcessesPane, session, 198, 3)


def test_details_tell_no_tuning_from_tuning_that_could_not_be_read(pane):
    drawn(pane, cluster_of(ProcessInfo(3, tuning={})), 80, 5, keys=["e"])
    assert pane.shell.show.call_args.args[1].endswith("none")
    drawn(pane, cluster_of(ProcessInfo(3)), 80, 5, keys=["e"])
    assert "cannot be read" in pane.shell.show.call_args.args[1]


@pytest.mark.parametrize(
    ("typed", "number"), [("", 15), ("kill", 9), ("-9", 9), (" SIGUSR1", 10), ("0", None), ("x", None)]
)
def test_a_signal_is_chosen_by_name_or_number_for_the_process_that_was_selected(pane, typed, number):
    drawn(pane, cluster_of(ProcessInfo(3, 77)), 80, 5, keys="k")
    drawn(pane, cluster_of(ProcessInfo(4, 78)), 80, 5)
    pane.shell.ask.call_args.args[2](typed)
    assert [call.args for call in pane.shell.signal.call_args_list] == (
        [("a", 3, 77, number)] if number else []
    )


def test_an_unresolved_pid_or_a_mere_parent_gets_no_signal(pane):
    drawn(pane, cluster_of(ProcessInfo(3, resolved=False)), 80, 5, keys="k")
    drawn(pane, cluster_of(ProcessInfo(3, 1, ancestors=((2, "sh"),))), 80, 5, keys=["t", "home", "k"])
    assert (pane.shell.notify.call_count, pane.shell.ask.call_count) == (2, 0)


def test_each_core_the_load_and_each_processs_state_are_shown(pane):
    session = Session()
    processes = ProcessLayout((ProcessInfo(3, 1), ProcessInfo(4, 1)))
    sample = Sample(
        0,
        0,
        processes=ProcessSample((0, 0), (1,) * 2 * len(USAGE), "TD"),
        host=HostSample(core_tenths="90-", load=(1.5, 0.25, 0.0)),
    )
    session.ingest(Arrival("a", message, 0) for message in (Layout(processes=processes), sample))
    title, cores, _, first, second, *_ = drawn(pane, session, 78, 19).splitlines()
    assert title.endswith("load 1.50 0.25 0.00")
    assert cores.split() == ["cores", "0", "█" * 10, "1", "·" * 10, "2", "–"]
    assert ("stopped" in first, "disk" in second) == (True, True)
